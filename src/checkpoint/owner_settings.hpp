#pragma once

#include "checkpoint/contents.hpp"
#include "checkpoint/source.hpp"

// Saving, comparing and restoring what Stateful::settings gives.

namespace meshard::detail {

/// Collective. Returns the settings of all ranks' owners on rank 0, and nothing elsewhere. It
/// leaves out, and logs, a setting of which ranks have different values.
StoredSettings gather_settings(const Contents& contents);

/// What a load does about settings. It refers to the contents.
class SettingsLoad {
 public:
  /// Collective. Reads the stored settings and compares them, but changes nothing.
  SettingsLoad(const Contents& contents, const Source& source, const LoadOptions& options);

  /// Collective. Restores the settings, or else logs and returns those that differ.
  [[nodiscard]] std::vector<SettingDifference> finish() const;

 private:
  void match(const StoredSettings& stored, const LoadOptions& options);
  [[nodiscard]] std::string encode_differences() const;

  const Contents& contents_;
  std::string source_name_;
  bool restores_;
  bool lacks_settings_ = false;  ///< An owner has settings, but the source has none at all.
  // By owner. Once they are matched, both hold just the settings that the source has.
  std::vector<std::vector<Setting>> present_;
  std::vector<std::vector<Setting>> stored_;
  std::vector<SettingDifference> differences_;
};

}  // namespace meshard::detail
