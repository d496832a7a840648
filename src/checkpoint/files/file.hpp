#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace meshard::detail {

/// A regular file, open for reading. Its errors name it.
class File {
 public:
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] std::string name() const { return path_.string(); }
  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Fills all of `into`.
  void read(std::uint64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t length) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
};

/// Whether anything has this name. A dangling link counts, and so does a name that cannot be looked
/// up: opening it then gives the cause.
bool is_listed(const std::filesystem::path& path);

/// The names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// What errno says.
std::string last_system_error();

}  // namespace meshard::detail
