#pragma once

#include <map>
#include <memory>

#include "checkpoint/block_traffic.hpp"
#include "checkpoint/files/safetensors.hpp"
#include "meshard/load.hpp"

namespace meshard::detail {

/// What to read, and where to.
struct Reading {
  struct Target {
    std::size_t stored = 0;
    StateEntry entry;
  };

  std::vector<const StoredTensor*> stored;  ///< The same on all ranks. All have a dtype.
  std::vector<Target> targets;              ///< This rank's.
};

/// What a load reads from. Its calls are collective, and return the bytes that this rank has read.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  virtual std::size_t read(const Reading& reading) = 0;

  /// Checks the same data against its checksums, and writes nothing.
  virtual std::size_t verify(const Reading& reading) = 0;

  /// Local, and only for rank 0. Empty if the source has none.
  [[nodiscard]] virtual StoredSettings settings() const { return {}; }

  std::string name;
  std::string version;  ///< Differs between ranks that did not open the same thing.
  std::map<std::string, StoredTensors> sections;
};

/// Collective.
std::unique_ptr<Source> open_files(const Group& group, const std::filesystem::path& path,
                                   const std::vector<std::string>& sections, bool show_progress);

/// A reading of whole blocks, each by one rank. It refers to the reading.
struct BlockReading {
  /// Collective. `bytes_of` gives the size of a StoredTensor::file.
  BlockReading(const Group& group, const Reading& reading, std::uint64_t block_bytes,
               const std::function<std::uint64_t(const std::string&)>& bytes_of,
               std::optional<int> sole_reader = {});

  BlockMap blocks;
  std::vector<PlacedArray> arrays;
  std::vector<LocalShard> shards;
  IoPlan io_plan;
};

}  // namespace meshard::detail
