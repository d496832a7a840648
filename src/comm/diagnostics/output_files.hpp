#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

// The files that traces and flight records go to.

namespace meshard::detail {

/// A file that takes its name only when it is whole, since the job may be killed at any moment.
/// What is no regular file, such as a pipe, is written to directly.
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
  std::filesystem::path draft_;  ///< Empty if there is none.
  std::FILE* file_ = nullptr;
};

/// "trace.json" and "rank-3" give "trace.rank-3.json".
std::filesystem::path with_infix(const std::filesystem::path& path, std::string_view infix);

// Each gives a path that no other context of the job has, and throws if it cannot be written.

std::filesystem::path claim_record_file(const std::filesystem::path& folder);

/// For a context's rank 0.
std::filesystem::path claim_trace_file(const std::filesystem::path& path);

}  // namespace meshard::detail
