#pragma once

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/files/progress_line.hpp"

namespace meshard::detail {

/// Reads all files that the manifest lists, in one process. Returns what is wrong with each.
std::vector<std::string> find_damage(const std::filesystem::path& folder, const Manifest& manifest,
                                     ProgressLine& progress);

}  // namespace meshard::detail
