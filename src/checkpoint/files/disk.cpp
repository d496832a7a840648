#include "checkpoint/files/disk.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "checkpoint/files/file.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

constexpr std::array kOpenFlags = {O_WRONLY | O_CREAT | O_EXCL, O_WRONLY, O_RDONLY | O_DIRECTORY};

[[noreturn]] void fail_to(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = last_system_error();
  fail(ErrorCode::io, "cannot {} {}: {}", action, path.string(), cause);
}

}  // namespace

OpenFile::OpenFile(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      mode_(mode),
      descriptor_(open(path_.c_str(), kOpenFlags[static_cast<int>(mode)] | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0 && mode == Mode::write && errno == ENOENT) {
    fail(ErrorCode::io,
         "cannot open {}, which another rank has made; all ranks must see the same file system, "
         "and no other job may save to the same path",
         path_.string());
  }
  if (descriptor_ < 0) fail_to(mode == Mode::create ? "create" : "open", path_);
}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void OpenFile::check(bool succeeded, std::string_view action) const {
  if (!succeeded) fail_to(action, path_);
}

void OpenFile::resize(std::uint64_t bytes) const {
  check(ftruncate(descriptor_, static_cast<off_t>(bytes)) == 0, "set the size of");
}

void OpenFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t put = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put == 0) errno = ENOSPC;
    check(put > 0, "write");
    offset += put;
    bytes = bytes.subspan(put);
  }
}

void OpenFile::start_writeback(std::uint64_t offset, std::uint64_t bytes) const {
  sync_file_range(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes),
                  SYNC_FILE_RANGE_WRITE);
}

void OpenFile::sync_and_close() {
  int status = 0;
  while ((status = fsync(descriptor_)) != 0 && errno == EINTR) continue;
  // Some file systems have nothing to sync for a folder, and say so with an error.
  check(status == 0 || (mode_ == Mode::folder && (errno == EINVAL || errno == ENOTSUP)), "sync");
  close();
}

void OpenFile::close() { check(::close(std::exchange(descriptor_, -1)) == 0, "finish writing"); }

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  OpenFile file(path, OpenFile::Mode::create);
  file.write(0, std::as_bytes(std::span(bytes)));
  file.sync_and_close();
}

void make_folder(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> missing;
  for (auto each = path; !each.empty() && !is_listed(each); each = each.parent_path()) {
    missing.push_back(each);
  }
  for (auto each = missing.rbegin(); each != missing.rend(); ++each) {
    if (mkdir(each->c_str(), 0777) != 0 && errno != EEXIST) fail_to("make the folder", *each);
    if (*each != path) sync_folder(each->parent_path());
  }
}

void sync_folder(const std::filesystem::path& path) {
  OpenFile(path, OpenFile::Mode::folder).sync_and_close();
}

void move_entry(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("rename " + from.string() + " to", to);
}

// NOLINTNEXTLINE(misc-no-recursion): the longest path that the system takes bounds the depth.
void remove_entry(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_directory(std::filesystem::symlink_status(path, ignored))) {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("remove", path);
    return;
  }
  for (const std::string& name : list_folder(path)) remove_entry(path / name);
  if (rmdir(path.c_str()) != 0) fail_to("remove", path);
}

}  // namespace meshard::detail
