#pragma once

#include <map>
#include <span>

#include "checkpoint/files/blocks.hpp"
#include "checkpoint/files/manifest.hpp"
#include "meshard/dtype.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// A tensor or extra state of a whole state dict.
struct Item {
  enum class Kind : std::uint8_t { tensor, common_extra, rank_extra };

  std::string section;
  std::string name;
  Kind kind = Kind::tensor;
  Shape shape{};
  DType dtype = DType::u8;
  std::vector<std::string> aliases{};
  std::uint64_t print = 0;  ///< Of a value that must be the same on all ranks.
  std::vector<std::int64_t> rank_sizes{};

  [[nodiscard]] std::uint64_t bytes() const { return element_count(shape) * size_of(dtype); }

  friend bool operator==(const Item&, const Item&) = default;
};

/// Where a dense array lies among the files of a BlockMap.
struct PlacedArray {
  std::size_t file = 0;
  std::uint64_t begin = 0;
  Shape shape;
  DType dtype = DType::u8;
  std::string_view name{};
};

/// Where every byte of a save goes. It depends on the items alone, and so not on the mesh.
struct FilePlan {
  /// The items must outlive `arrays`.
  FilePlan(std::span<const Item> items, std::uint64_t block_bytes, std::uint64_t file_bytes);

  /// For a file that one rank writes whole. Refuses a name that cannot be one, or is taken.
  void add_small_file(const std::string& name, std::string bytes);

  /// Takes a checksum for each block.
  [[nodiscard]] std::string manifest_text(std::span<const std::uint64_t> checksums) const;

  BlockMap blocks;
  std::vector<PlacedArray> arrays;   ///< The items, and then each file's header.
  std::vector<std::string> headers;  ///< By file.
  std::map<std::string, std::string> small_files;
  Manifest manifest;  ///< Without the checksums of `blocks`.
};

/// Whether JSON can hold it.
bool is_utf8(const std::string& text);

}  // namespace meshard::detail
