#pragma once

#include <filesystem>

#include "checkpoint/files/safetensors.hpp"

namespace meshard::detail {

/// Whether the file is to be read as NumPy's: by its name, or else by its first bytes.
bool is_npy(const std::filesystem::path& path);

/// Reads the header of a .npy file, and checks it against the file's size. The array is named after
/// the file, without its extension.
StoredTensors read_npy(const std::filesystem::path& path);

}  // namespace meshard::detail
