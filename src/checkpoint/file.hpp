#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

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

}  // namespace meshard::detail
