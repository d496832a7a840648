#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/safetensors.hpp"

namespace meshard::detail {

/// The tensors of one section of the checkpoint at `path`, which is a folder, a file or an index.
StoredTensors read_catalog(const std::filesystem::path& path, const std::string& section);

}  // namespace meshard::detail
