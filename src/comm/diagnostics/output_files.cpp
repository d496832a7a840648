#include "comm/diagnostics/output_files.hpp"

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

bool is_special_file(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::symlink_status(path, ignored);
  return exists(status) && !is_regular_file(status);
}

/// Returns an absolute path, since the program may change its working directory. The second context
/// that asks for "trace.json" gets "trace.2.json".
std::filesystem::path claim_path(const std::filesystem::path& wanted, std::string_view variable) {
  static std::mutex mutex;
  static std::map<std::filesystem::path, int> claims;
  try {
    std::filesystem::path path = std::filesystem::absolute(wanted);
    if (std::filesystem::is_directory(path)) fail(ErrorCode::io, "{} is a folder", path.string());
    if (is_special_file(path)) return path;
    const std::lock_guard lock(mutex);
    if (const int claim = ++claims[path]; claim > 1) path = with_infix(path, std::to_string(claim));
    const OutputFile probe(path);
    return path;
  } catch (const std::exception& error) {
    refuse("{}: {}", variable, error.what());
  }
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      temporary_(is_special_file(path_) ? "" : path_.string() + ".part"),
      file_(std::fopen((temporary_.empty() ? path_ : temporary_).c_str(), "we")) {
  if (file_ == nullptr) report_failure();
}

OutputFile::~OutputFile() {
  if (file_ != nullptr) std::fclose(file_);
  if (!temporary_.empty()) std::remove(temporary_.c_str());
}

void OutputFile::write(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), file_) != text.size()) report_failure();
}

void OutputFile::commit() {
  if (std::fclose(std::exchange(file_, nullptr)) != 0) report_failure();
  if (!temporary_.empty() && std::rename(temporary_.c_str(), path_.c_str()) != 0) report_failure();
  temporary_.clear();
}

void OutputFile::report_failure() const {
  const char* const reason = std::strerror(errno);
  fail(ErrorCode::io, "cannot write {}: {}", path_.string(), reason);
}

std::filesystem::path with_infix(const std::filesystem::path& path, std::string_view infix) {
  return path.parent_path() /
         fmt::format("{}.{}{}", path.stem().string(), infix, path.extension().string());
}

std::filesystem::path claim_record_file(const std::filesystem::path& folder) {
  // If this fails, claim_path reports the reason.
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  return claim_path(folder / fmt::format("rank-{}.txt", rank_in(MPI_COMM_WORLD)),
                    "MESHARD_FLIGHT_RECORD");
}

std::filesystem::path claim_trace_file(const std::filesystem::path& path) {
  const int first = rank_in(MPI_COMM_WORLD);
  return claim_path(first == 0 ? path : with_infix(path, fmt::format("from-{}", first)),
                    "MESHARD_TRACE");
}

}  // namespace meshard::detail
