#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/files/manifest.hpp"
#include "checkpoint/files/safetensors.hpp"

namespace meshard::detail {

/// What a checkpoint holds, and where. Its files' sizes and headers have been checked.
struct Catalog {
  std::filesystem::path folder;      ///< Empty for a file or index that has no manifest.
  std::optional<Manifest> manifest;  ///< Nothing for files that have no checksums.
  /// Extra state is in its owner's section.
  std::map<std::string, StoredTensors> sections;
  /// The path was one file or section of a checkpoint. A load knows this only on rank 0.
  bool is_part = false;
};

/// `path` is a folder, or for one section a file or an index. Reads those of the sections that are
/// there, or all if none is named. Throws if it finds none.
Catalog read_catalog(const std::filesystem::path& path, const std::vector<std::string>& sections);

/// Whether it is a folder of files that meshard saved, but without their manifest.
bool lacks_its_manifest(const Catalog& catalog);

/// Whether these are the StoredTensor::rank_sizes of so many bytes.
bool add_up_to(const std::vector<std::int64_t>& rank_sizes, std::uint64_t bytes);

inline StoredTensors read_section(const std::filesystem::path& path, const std::string& section) {
  return std::move(read_catalog(path, {section}).sections.begin()->second);
}

}  // namespace meshard::detail
