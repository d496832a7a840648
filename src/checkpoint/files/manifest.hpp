#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace meshard::detail {

inline constexpr const char* kManifestName = "meshard.json";
inline constexpr const char* kSettingsName = "meshard-settings.json";

/// All sections' extra state lies in the files of a section with this name.
inline constexpr const char* kExtraSection = "extra_state";
inline constexpr std::string_view kExtraSuffix = "._extra_state";

/// What docs/checkpoint-format.md specifies.
struct Manifest {
  static constexpr std::uint64_t kVersion = 2;
  static constexpr std::uint64_t kLeastBlock = 64;
  static constexpr std::uint64_t kMostBlock = std::uint64_t{64} << 20;

  static constexpr bool is_block_size(std::uint64_t bytes) {
    return bytes > 0 && bytes % kLeastBlock == 0 && bytes <= kMostBlock;
  }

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
    std::vector<std::string> not_finite;  ///< Its tensors that hold NaN or an infinity.
    std::vector<std::string> diverged;    ///< Those of them that are trained weights.
    /// Each rank's bytes, or nothing where all have the same.
    std::map<std::string, std::vector<std::int64_t>> extra_state;
    /// For each tensor that was saved as rows: the count of each rank that had it.
    std::map<std::string, std::vector<std::int64_t>> rows;
    std::string narrowed;  ///< The dtype that the save rounded tensors to, if it rounded any.
  };

  /// What the paths of a section's files start with, such as "model" or "optimizer/model".
  [[nodiscard]] std::string stem_of(const std::string& section) const {
    return version == 1 || section == "model" ? section : section + "/model";
  }

  /// A trained weight that is not finite, or null.
  [[nodiscard]] const std::string* first_diverged() const {
    for (const auto& [name, section] : sections) {
      if (!section.diverged.empty()) return &section.diverged.front();
    }
    return nullptr;
  }

  std::uint64_t version = kVersion;
  std::uint64_t block_bytes = 0;
  std::map<std::string, Listed> files;  ///< By their paths inside the checkpoint.
  std::map<std::string, Section> sections;
  std::uint64_t checksum = 0;  ///< Of a manifest that was read.
};

/// Reads a folder's manifest, and checks it against itself. A newer version is `unavailable`.
Manifest read_manifest(const std::filesystem::path& folder);

std::string to_text(const Manifest& manifest);

inline std::string index_name_of(const std::string& stem) {
  return stem + ".safetensors.index.json";
}

/// The folders that the manifest has files in, below its own.
std::set<std::string> subfolders_of(const Manifest& manifest);

/// Throws if the folder has an unlisted file that other tools would take for a section's.
void check_unshadowed(const std::filesystem::path& folder, const Manifest& manifest);

/// Throws unless the file is there, with the size that the manifest gives.
void check_size(const std::filesystem::path& folder, const Manifest& manifest,
                const std::string& name);

}  // namespace meshard::detail
