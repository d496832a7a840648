#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/disk.hpp"
#include "checkpoint/files/file.hpp"

namespace meshard::detail {

/// The stretch of a file that has one checksum, and one writer or reader.
struct Block {
  std::size_t number = 0;  ///< Among those of all files.
  std::size_t file = 0;
  std::uint64_t begin = 0;
  std::size_t bytes = 0;
};

/// Where a block's bytes lie in memory, in order.
using Segments = std::span<const std::span<std::byte>>;

/// Files, cut into blocks.
class BlockMap {
 public:
  explicit BlockMap(std::uint64_t block_bytes) : block_bytes_(block_bytes) {}

  /// Returns the file's number.
  std::size_t add_file(std::string name, std::uint64_t bytes);

  [[nodiscard]] std::size_t count() const { return firsts_.back(); }
  [[nodiscard]] std::uint64_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] Block block(std::size_t number) const;
  [[nodiscard]] Block block_at(std::size_t file, std::uint64_t offset) const;

 private:
  std::uint64_t block_bytes_;
  std::vector<std::string> names_;
  std::vector<std::uint64_t> sizes_;
  std::vector<std::size_t> firsts_ = {0};
};

/// Writes into files that are there. Blocks of one file should come together.
class BlockWriter {
 public:
  /// Sees each piece of a block, with its offset in the file, while that piece is in the cache.
  using Inspector = std::function<void(std::uint64_t, std::span<const std::byte>)>;

  explicit BlockWriter(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Returns the block's checksum.
  std::uint64_t write(const std::string& name, const Block& block, Segments segments,
                      const Inspector& inspect);

  /// Syncs the last file.
  void finish();

 private:
  std::filesystem::path folder_;
  std::string name_;
  std::optional<OpenFile> file_;
  Checksum checksum_;
};

class BlockReader {
 public:
  /// Throws unless the block has that checksum.
  void read(const std::string& path, const Block& block, Segments segments, std::uint64_t checksum);

 private:
  std::optional<File> file_;
  Checksum checksum_;
};

}  // namespace meshard::detail
