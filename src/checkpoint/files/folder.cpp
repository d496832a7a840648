#include "checkpoint/files/folder.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <random>

#include "checkpoint/files/disk.hpp"
#include "checkpoint/files/file.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDebrisMark = ".meshard-";
constexpr std::size_t kIdDigits = 16;

fs::path beside(const fs::path& folder, std::string_view kind) {
  return folder.parent_path() /
         fmt::format(".{}{}{}", folder.filename().string(), kDebrisMark, kind);
}

// Two jobs that save to one path must never write into one folder.
fs::path unique_beside(const fs::path& folder, std::string_view kind) {
  std::random_device random;
  return beside(folder, fmt::format("{}-{:08x}{:08x}", kind, random(), random()));
}

/// Absolute, and past all links, also one whose folder a crash has left aside.
fs::path resolve(const fs::path& given) {
  std::error_code error;
  fs::path path = fs::absolute(given, error);
  for (int links = 0; !error && links < 40; ++links) {
    path = fs::weakly_canonical(path, error);
    if (!path.has_filename()) path = path.parent_path();
    std::error_code absent;
    if (error || !fs::is_symlink(path, absent)) break;
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  if (error) fail(ErrorCode::io, "cannot look up {}: {}", given.string(), error.message());
  return path;
}

/// A job script's `mkdir -p` must not hide the checkpoint that lies aside.
bool is_vacant(const fs::path& path) {
  std::error_code error;
  return !is_listed(path) || (fs::is_directory(path, error) && fs::is_empty(path, error));
}

/// The paths of what the manifest does not list, such as a tokenizer that the user has put there.
std::vector<std::string> added_entries(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  const std::set<std::string> subfolders = subfolders_of(manifest);
  std::vector<std::string> paths;
  for (const std::string& name : list_folder(folder)) {
    if (!subfolders.contains(name)) {
      paths.push_back(name);
      continue;
    }
    for (const std::string& inner : list_folder(folder / name))
      paths.push_back(fs::path(name) / inner);
  }
  std::erase_if(paths, [&](const std::string& path) {
    return path == kManifestName || manifest.files.contains(path);
  });
  return paths;
}

/// Moves what a user has added into the new checkpoint. A file of the save's replaces the user's.
// NOLINTNEXTLINE(misc-no-recursion): the longest path that the system takes bounds the depth.
void carry_over(const fs::path& from, const fs::path& to) {
  const auto is_folder = [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_directory(fs::symlink_status(path, ignored));
  };
  if (!is_listed(to)) {
    make_folder(to.parent_path());
    move_entry(from, to);
  } else if (is_folder(from) && is_folder(to)) {
    for (const std::string& name : list_folder(from)) carry_over(from / name, to / name);
  } else if (is_folder(from) || is_folder(to)) {
    carry_over(from, to.string() + ".added");
  }
}

void check_replaceable(const fs::path& path) {
  if (is_vacant(path)) return;
  if (!is_listed(path / kManifestName)) {
    refuse("{} is there already, and is no checkpoint of meshard's; save to another path",
           path.string());
  }
  try {
    check_unshadowed(path, read_manifest(path));
  } catch (const Error& error) {
    fail(error.code(), "{}; so its folder is not replaced: move that away, or save elsewhere",
         error.what());
  }
}

/// Now, and not at the rename after all is written.
void check_movable(const fs::path& path) {
  struct stat own{};
  struct stat parent{};
  if (stat(path.c_str(), &own) != 0 || stat(path.parent_path().c_str(), &parent) != 0) return;
  std::error_code ignored;
  if (own.st_dev != parent.st_dev || fs::equivalent(path, ".", ignored)) {
    refuse(
        "{} is the working folder or a mount point, which cannot be replaced; save to a folder "
        "inside it",
        path.string());
  }
}

// The rename comes first, so that no half-deleted folder has a name that counts.
void throw_away(const fs::path& entry, const fs::path& folder) {
  const fs::path gone = unique_beside(folder, "gone");
  move_entry(entry, gone);
  remove_entry(gone);
}

/// The old checkpoint, once the new one is in place.
void retire(const fs::path& folder) {
  const fs::path old = beside(folder, "old");
  read_manifest(folder);
  std::set<fs::path> changed = {folder};
  for (const std::string& path : added_entries(old)) {
    carry_over(old / path, folder / path);
    changed.insert((folder / path).parent_path());
  }
  for (const fs::path& each : changed) sync_folder(each);
  throw_away(old, folder);
}

template <class Step>
void tidy(const Log& log, const Step& step) noexcept {
  try {
    step();
  } catch (const std::exception& error) {
    log.write(LogLevel::warn, "{}; a later save will try again", error.what());
  }
}

}  // namespace

fs::path folder_to_read(const fs::path& path) {
  if (!is_vacant(path)) return path;
  const fs::path old = beside(resolve(path), "old");
  return is_listed(old / kManifestName) ? old : path;
}

std::optional<std::string> owner_of_debris(const std::string& entry) {
  const std::size_t mark = entry.rfind(kDebrisMark);
  if (!entry.starts_with('.') || mark == std::string::npos || mark < 2) return std::nullopt;
  const std::string kind = entry.substr(mark + kDebrisMark.size());
  const auto has_id = [&](std::string_view start) {
    return kind.starts_with(start) && kind.size() == start.size() + kIdDigits;
  };
  if (kind != "old" && !has_id("new-") && !has_id("gone-")) return std::nullopt;
  return entry.substr(1, mark - 1);
}

void recover(const fs::path& folder, const Log& log) {
  const fs::path old = beside(folder, "old");
  if (is_listed(old) && is_vacant(folder)) move_entry(old, folder);
  tidy(log, [&] {
    if (!is_listed(folder.parent_path())) return;
    for (const std::string& name : list_folder(folder.parent_path())) {
      if (owner_of_debris(name) != folder.filename()) continue;
      const fs::path entry = folder.parent_path() / name;
      if (entry == old) sync_folder(folder.parent_path());
      tidy(log, [&] { entry == old ? retire(folder) : throw_away(entry, folder); });
    }
  });
}

void remove_checkpoint(const fs::path& folder, const Log& log) {
  tidy(log, [&] {
    std::error_code ignored;
    if (fs::is_symlink(folder, ignored)) return;
    if (const std::vector added = added_entries(folder); !added.empty()) {
      log.write(LogLevel::warn, "{} is kept, because {} was added to it", folder.string(),
                added[0]);
    } else if (!is_listed(beside(folder, "old"))) {
      throw_away(folder, folder);
    }
  });
}

fs::path set_aside(const fs::path& folder, std::string_view reason) {
  fs::path aside = fmt::format("{}.{}-{:08x}", folder.string(), reason, std::random_device()());
  move_entry(folder, aside);
  return aside;
}

// Lustre gives its preferred size only for files, not for folders.
std::uint64_t file_system_block(const fs::path& path) {
  fs::path target = resolve(path);
  while (!is_listed(target.parent_path())) target = target.parent_path();
  const fs::path probe = unique_beside(target, "gone");
  struct stat status{};
  if (std::ofstream(probe).is_open()) {
    stat(probe.c_str(), &status);
    std::remove(probe.c_str());
  }
  return std::max<std::uint64_t>(status.st_blksize, 1);
}

Replacement::Replacement(const fs::path& path, Log log)
    : target_(resolve(path)), staging_(unique_beside(target_, "new")), log_(std::move(log)) {
  check_replaceable(target_);
  check_movable(target_);
  recover(target_, log_);
  make_folder(staging_);
}

void Replacement::protect_finite_weights(const std::string& diverged) const {
  if (!is_listed(target_ / kManifestName) || read_manifest(target_).first_diverged() != nullptr)
    return;
  fail(ErrorCode::not_finite,
       "the parameter \"{}\" is not finite, so the checkpoint that is there was not replaced",
       diverged);
}

void Replacement::commit() {
  sync_folder(staging_);
  check_replaceable(target_);
  const fs::path old = beside(target_, "old");
  // A folder cannot be renamed over one that has files.
  const bool replaces = !is_vacant(target_);
  if (replaces) move_entry(target_, old);
  try {
    move_entry(staging_, target_);
  } catch (const Error&) {
    if (replaces) tidy(log_, [&] { move_entry(old, target_); });
    throw;
  }
  try {
    sync_folder(target_.parent_path());
  } catch (const Error& error) {
    fail(error.code(), "{}; the new checkpoint is in place, but a power cut may undo that",
         error.what());
  }
  if (replaces) tidy(log_, [&] { retire(target_); });
}

void Replacement::discard() const noexcept {
  tidy(log_, [&] {
    if (is_listed(staging_)) throw_away(staging_, target_);
  });
}

}  // namespace meshard::detail
