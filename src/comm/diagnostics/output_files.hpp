#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

// The files that traces and flight records go to.

namespace meshard::detail {

/// Writes to "<path>.part", and renames that file in `commit`, so that a killed job leaves no
/// partial file under the final name. A path that is not a regular file, such as a FIFO or a
/// symbolic link, is written directly. One thread at a time may use it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view text);
  void commit();

 private:
  [[noreturn]] void report_failure() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;  ///< Empty when writing directly, and after `commit`.
  std::FILE* file_ = nullptr;
};

/// "trace.json" and "rank-3" give "trace.rank-3.json".
std::filesystem::path with_infix(const std::filesystem::path& path, std::string_view infix);

// Each of these returns a path that no other context of the job uses, and throws if the path cannot
// be written.

std::filesystem::path claim_record_file(const std::filesystem::path& folder);

/// For a context's rank 0.
std::filesystem::path claim_trace_file(const std::filesystem::path& path);

}  // namespace meshard::detail
