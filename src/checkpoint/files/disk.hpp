#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

// All changes to a file system. They use nothing that NFS or Lustre lacks: no locks, no hard links
// and no exchanging rename. Each throws an error that names the path.

namespace meshard::detail {

/// A file or folder, open for writing or syncing.
class OpenFile {
 public:
  enum class Mode : std::uint8_t { create, write, folder };

  OpenFile(std::filesystem::path path, Mode mode);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  void resize(std::uint64_t bytes) const;

  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;

  /// Only advice: the disk can work while the next bytes are made.
  void start_writeback(std::uint64_t offset, std::uint64_t bytes) const;

  /// Returns once all is on the disk. A network file system may report a failure only here.
  void sync_and_close();
  void close();

 private:
  void check(bool succeeded, std::string_view action) const;

  std::filesystem::path path_;
  Mode mode_;
  int descriptor_;
};

/// A new file, synced.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Also makes, and syncs, the parents that are missing.
void make_folder(const std::filesystem::path& path);
void sync_folder(const std::filesystem::path& path);
void move_entry(const std::filesystem::path& from, const std::filesystem::path& to);

/// A file, or a folder with all that is in it. It follows no link.
void remove_entry(const std::filesystem::path& path);

}  // namespace meshard::detail
