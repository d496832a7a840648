#pragma once

#include <map>
#include <span>

#include "checkpoint/files/blocks.hpp"
#include "checkpoint/files/manifest.hpp"
#include "checkpoint/files/settings_file.hpp"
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
  // As in StateEntry.
  bool is_trained = false;
  bool zero_if_absent = false;
  /// The ranks have any number of its rows. The first size is 0 until a save has counted them.
  bool is_rows = false;
  std::vector<std::int64_t> row_counts{};  ///< Of each rank that has it. Only rank 0 knows them.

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

  /// Adds the file of settings, if there are any.
  void add_settings(const StoredSettings& settings);

  /// Writing the blocks gives so many results: a checksum for each block, and then a flag for each
  /// of `floats`, which is 1 if it is not finite. A rank has 0 for those that it knows nothing of.
  [[nodiscard]] std::size_t result_count() const { return blocks.count() + floats.size(); }

  /// Sets the flags of the tensors that have NaN or an infinity in these bytes, which start at
  /// `begin` in that file.
  void flag_not_finite(std::size_t file, std::uint64_t begin, std::span<const std::byte> bytes,
                       std::span<std::uint64_t> results) const;

  [[nodiscard]] Manifest finished_manifest(std::span<const std::uint64_t> results) const;

  struct FloatTensor {
    std::size_t file = 0;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    DType dtype = DType::f32;
    bool is_trained = false;
    std::string section;
    std::string name;
  };

  std::vector<FloatTensor> floats;  ///< In the order of their bytes.

  BlockMap blocks;
  std::vector<PlacedArray> arrays;   ///< The items, and then each file's header.
  std::vector<std::string> headers;  ///< By file.
  std::map<std::string, std::string> small_files;
  Manifest manifest;  ///< Without the checksums of `blocks`.
};

/// The least multiple of the file system's block that has 2 MiB, if a manifest allows that.
std::uint64_t default_block_bytes(std::uint64_t file_system_block);

/// Whether JSON can hold it.
bool is_utf8(const std::string& text);

}  // namespace meshard::detail
