#pragma once

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/files/progress_line.hpp"

namespace meshard::detail {

/// Reads all files that the manifest lists, in one process. Returns what is wrong with each.
std::vector<std::string> find_damage(const std::filesystem::path& folder, const Manifest& manifest,
                                     ProgressLine& progress);

/// Checks the header and size of every safetensors file in and below the catalog's folder, apart
/// from those that have checksums. Returns what is wrong with each.
std::vector<std::string> find_damage_without_checksums(const Catalog& catalog);

/// Divides the blocks of the tensors' and settings' files among `processes` processes, and checks
/// those of number `process`. Throws if one does not match its checksum.
void check_assigned_blocks(const std::filesystem::path& folder, int process, int processes);

}  // namespace meshard::detail
