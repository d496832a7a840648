#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/files/safetensors.hpp"

// Weights without a manifest, as transformers and PyTorch save them.

namespace meshard::detail {

/// A safetensors file, an index or a .npy file.
StoredTensors read_plain_file(const std::filesystem::path& path);

/// Those of the wanted sections that the folder has, or all if none is named. Throws if it has
/// none, or two sets of files for one.
std::map<std::string, StoredTensors> read_plain_folder(const std::filesystem::path& folder,
                                                       std::vector<std::string> wanted);

}  // namespace meshard::detail
