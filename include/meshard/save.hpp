#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "meshard/state_dict.hpp"

namespace meshard {

namespace detail {
class BackgroundSave;
}  // namespace detail

struct SaveOptions {
  /// Further files for the same commit, such as config.json: names and contents. Rank 0's count.
  std::map<std::string, std::string> files{};

  /// A larger section becomes numbered files and an index. No tensor is divided.
  std::uint64_t file_bytes = std::uint64_t{5} << 30;

  /// What has one writer and one checksum: a power of two from 64 to 16 MiB. Keep it a multiple of
  /// the page size and, on Lustre, of the stripe size.
  std::size_t block_bytes = std::size_t{2} << 20;

  bool show_progress = true;  ///< Of a long save, if rank 0 writes to a terminal.
};

/// Writes the state as a folder of safetensors files, which loads on any mesh: all of it, or
/// nothing. A checkpoint that is there stays loadable until the new one is whole. Any other folder
/// is refused, unless it is empty. All ranks must see the same file system.
///
/// Collective over the state's group, and blocking. All ranks throw the same error.
MESHARD_API void save(const StateDict& state, const std::filesystem::path& path,
                      const SaveOptions& options = {});

/// A save that goes on in the background. Dropping the handle does not stop it.
class MESHARD_API PendingSave {
 public:
  PendingSave() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Collective. Returns once the checkpoint is committed, or throws why it is not.
  /// An empty handle has nothing to wait for.
  void wait() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::BackgroundSave> state_;
};

/// The same, but it returns once it has a copy of the state in host memory, which the StateDict
/// keeps for its next save. A thread then writes and commits that, without calling MPI.
/// The group's next save or load, or the context's end, waits for it and reports its failure.
MESHARD_API PendingSave save_async(const StateDict& state, const std::filesystem::path& path,
                                   const SaveOptions& options = {});

struct SeriesOptions {
  /// After a save, it deletes all but this many complete steps up to that one. By default it
  /// deletes none.
  std::optional<int> keep{};
};

/// A folder of checkpoints named step-N. Its saves also clear what crashed ones have left.
class MESHARD_API Series {
 public:
  explicit Series(std::filesystem::path folder, const SeriesOptions& options = {});

  [[nodiscard]] std::filesystem::path path_of(std::int64_t step) const;

  /// Collective. The highest step whose manifest is sound, and whose files have their sizes.
  [[nodiscard]] std::optional<std::int64_t> newest(const Group& group) const;

  void save(const StateDict& state, std::int64_t step, const SaveOptions& options = {}) const;
  // NOLINTNEXTLINE(modernize-use-nodiscard): the next save waits for it too.
  PendingSave save_async(const StateDict& state, std::int64_t step,
                         const SaveOptions& options = {}) const;

 private:
  std::filesystem::path folder_;
  SeriesOptions options_;
};

}  // namespace meshard
