#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/files/file.hpp"
#include "meshard/dtype.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

inline constexpr std::uint64_t kLongestHeader = 100'000'000;  // The format's own limit.

/// A dense array in a file.
struct StoredArray {
  std::string file;
  Shape shape;
  std::uint64_t begin = 0;  ///< From the start of the file.
  /// Where it lies in the whole tensor, if PyTorch saved it as one rank's piece.
  std::vector<std::int64_t> corner{};
  // Only in a .npy file.
  bool is_column_major = false;
  bool is_big_endian = false;
};

struct StoredTensor : StoredArray {
  std::string dtype_name;      ///< As the file spells it.
  std::optional<DType> dtype;  ///< Nothing if meshard has no such dtype.
  std::uint64_t bytes = 0;
  /// If there are any, they hold the data, and fill the shape exactly.
  std::vector<StoredArray> pieces{};
  /// Of extra state that was saved per rank: each rank's bytes, or -1 if it had none.
  std::vector<std::int64_t> rank_sizes{};
  bool by_meshard = false;
  bool is_alias = false;     ///< A second name for another tensor's bytes.
  bool is_nameless = false;  ///< The array of a .npy file, whose name is only that of the file.
  // A load knows these two only on rank 0.
  bool is_rows = false;  ///< It was saved through add_rows.
  /// The rows of each rank that saved it, or another tensor of its section and length.
  std::shared_ptr<const std::vector<std::int64_t>> row_counts{};
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// As a header spells it. Empty for c128, which the format lacks.
std::string_view stored_name_of(DType dtype);

/// meshard's name, or the file's for a dtype that meshard lacks or loads as bytes.
std::string dtype_name_of(const StoredTensor& tensor);

/// Reads a safetensors file's header, and checks it against itself and the file's size.
StoredTensors read_header(const std::filesystem::path& path);

/// The same for a header that has been read: the JSON after its length.
StoredTensors parse_header(const File& file, const std::string& text);

/// The same for all files that a Hugging Face index lists.
StoredTensors read_index(const std::filesystem::path& path);

}  // namespace meshard::detail
