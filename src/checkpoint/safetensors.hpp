#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "meshard/dtype.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

struct StoredTensor {
  std::filesystem::path file;
  std::string dtype_name;      ///< As the file spells it.
  std::optional<DType> dtype;  ///< Nothing if meshard has no such dtype.
  Shape shape;
  std::uint64_t begin = 0;  ///< From the start of the file.
  std::uint64_t bytes = 0;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads a safetensors file's header, and checks it against itself and the file's size.
StoredTensors read_header(const std::filesystem::path& path);

/// The same for all files that a Hugging Face index lists.
StoredTensors read_index(const std::filesystem::path& path);

}  // namespace meshard::detail
