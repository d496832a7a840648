#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace meshard::detail {

inline constexpr const char* kManifestName = "meshard.json";

/// All sections' extra state lies in the files of a section with this name.
inline constexpr const char* kExtraSection = "extra_state";
inline constexpr std::string_view kExtraSuffix = "._extra_state";

/// What docs/checkpoint-format.md specifies.
struct Manifest {
  static constexpr std::uint64_t kVersion = 1;
  static constexpr std::uint64_t kLeastBlock = 64;
  static constexpr std::uint64_t kMostBlock = std::uint64_t{16} << 20;

  struct Listed {
    std::uint64_t bytes = 0;
    std::vector<std::uint64_t> checksums{};  ///< Of each block.
    std::uint64_t header_bytes = 0;          ///< 0 unless it is a safetensors file.
    std::uint64_t header_checksum = 0;
  };

  struct Section {
    std::vector<std::string> files;
    std::map<std::string, std::string> aliases;  ///< Second names, and the stored ones.
    std::vector<std::string> c128;
    /// Each rank's bytes, or nothing where all have the same.
    std::map<std::string, std::vector<std::int64_t>> extra_state;
  };

  std::uint64_t block_bytes = 0;
  std::map<std::string, Listed> files;
  std::map<std::string, Section> sections;
  std::uint64_t checksum = 0;  ///< Of a manifest that was read.
};

/// Reads a folder's manifest, and checks it against itself. A newer version is `unavailable`.
Manifest read_manifest(const std::filesystem::path& folder);

std::string to_text(const Manifest& manifest);

inline std::string index_name_of(const std::string& section) {
  return section + ".safetensors.index.json";
}

/// Throws if the folder has an unlisted file that other tools would take for a section's.
void check_unshadowed(const std::filesystem::path& folder, const Manifest& manifest);

/// Throws unless the file is there, with the size that the manifest gives.
void check_size(const std::filesystem::path& folder, const Manifest& manifest,
                const std::string& name);

}  // namespace meshard::detail
