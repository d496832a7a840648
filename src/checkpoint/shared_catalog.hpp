#pragma once

#include "checkpoint/files/catalog.hpp"
#include "meshard/group.hpp"

namespace meshard::detail {

/// Collective. Reads and checks the catalog for a load. The first rank reads the manifest and the
/// headers, and broadcasts what it found, so the file system's load does not grow with the ranks.
/// Only ranks that spell the path differently, or see other files there, read for themselves.
///
/// The other ranks get just the part of the manifest that checks data: its files and block size.
Catalog read_catalog_together(const Group& group, const std::filesystem::path& path,
                              const std::vector<std::string>& sections);

}  // namespace meshard::detail
