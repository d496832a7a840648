#include "checkpoint/files/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/fail.hpp"

namespace meshard::detail {

std::string last_system_error() { return std::generic_category().message(errno); }

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() !=
         std::filesystem::file_type::not_found;
}

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail(ErrorCode::io, "cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
File::File(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    const std::string cause = last_system_error();
    std::error_code ignored;
    fail(ErrorCode::io, "cannot open {}: {}{}", name(), cause,
         std::filesystem::is_symlink(path_, ignored) ? " (it is a symbolic link)" : "");
  }
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(ErrorCode::io, "cannot read {}: it is not a regular file", name());
  }
  size_ = status.st_size;
}

File::~File() { close(descriptor_); }

void File::read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail(ErrorCode::io, "cannot read {}: {}", name(), last_system_error());
    if (got == 0)
      fail(ErrorCode::bad_file, "{} is cut short: it ends before byte {}", name(), offset);
    offset += got;
    into = into.subspan(got);
  }
}

std::string File::read_text(std::uint64_t offset, std::size_t length) const {
  std::string text(length, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace meshard::detail
