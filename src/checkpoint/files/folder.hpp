#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/log.hpp"

// How a checkpoint's folder is replaced so that a crash at any point leaves a whole one. Beside the
// folder NAME, these are meshard's own:
//   .NAME.meshard-new-ID   a save in the making
//   .NAME.meshard-old      the checkpoint that is being replaced; it counts while NAME is absent
//   .NAME.meshard-gone-ID  what is being deleted

namespace meshard::detail {

/// The path itself, unless a crash between a save's two renames has left its checkpoint aside.
std::filesystem::path folder_to_read(const std::filesystem::path& path);

/// The NAME that such an entry belongs to.
std::optional<std::string> owner_of_debris(const std::string& entry);

/// Puts back a checkpoint that a crash left aside, and removes what else earlier saves left.
/// Only the first can fail; for the rest, it logs a warning.
void recover(const std::filesystem::path& folder, const Log& log);

/// Deletes a checkpoint at once, and then its files. Leaves one to which files were added.
void remove_checkpoint(const std::filesystem::path& folder, const Log& log);

/// Renames a checkpoint to NAME.REASON-ID, which no save replaces or deletes. Returns that path.
std::filesystem::path set_aside(const std::filesystem::path& folder, std::string_view reason);

/// The size of write that the file system prefers for a checkpoint at this path. 1 if it is
/// unknown.
std::uint64_t file_system_block(const std::filesystem::path& path);

/// One save's hold on its path. One rank makes it.
class Replacement {
 public:
  /// Makes the folder to write into. Refuses a path that holds anything but a checkpoint.
  Replacement(const std::filesystem::path& path, Log log);

  [[nodiscard]] const std::filesystem::path& staging() const { return staging_; }

  /// Once all files in that folder are synced.
  void commit();

  /// For a save in which this weight is not finite. Throws if it would replace a checkpoint whose
  /// weights all are.
  void protect_finite_weights(const std::string& diverged) const;

  /// Removes what was written, unless it was committed.
  void discard() const noexcept;

 private:
  std::filesystem::path target_;
  std::filesystem::path staging_;
  Log log_;
};

}  // namespace meshard::detail
