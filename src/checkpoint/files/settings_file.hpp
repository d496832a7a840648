#pragma once

#include <map>
#include <string>

#include "checkpoint/files/file.hpp"
#include "checkpoint/files/manifest.hpp"

// The file that holds the owners' settings. They are not in the manifest, because a series reads
// the manifests of all its steps at every save.

namespace meshard::detail {

/// By section, and then by name.
using StoredSettings = std::map<std::string, std::map<std::string, double>>;

std::string settings_to_text(const StoredSettings& settings);

/// The text comes from the file.
StoredSettings parse_settings(const File& file, std::string_view text);

/// Checks the file against the manifest's checksums. Empty if the manifest lists no such file.
StoredSettings read_settings(const std::filesystem::path& folder, const Manifest& manifest);

}  // namespace meshard::detail
