#include "checkpoint/files/progress_line.hpp"

#include <unistd.h>

#include <filesystem>
#include <set>

#include "core/text.hpp"

namespace meshard::detail {

std::FILE* terminal() {
  if (isatty(STDERR_FILENO) != 0) return stderr;
  // A rank's stderr is a pipe, so it is the launcher's that counts.
  const std::filesystem::path parent = fmt::format("/proc/{}", getppid());
  const std::set<std::string> launchers = {"orterun", "prte", "prterun", "mpirun", "mpiexec"};
  std::error_code ignored;
  const std::string sink = read_symlink(parent / "fd/2", ignored);
  return launchers.contains(read_symlink(parent / "exe", ignored).stem()) &&
                 (sink.starts_with("/dev/pts/") || sink.starts_with("/dev/tty"))
             ? stderr
             : nullptr;
}

ProgressLine::~ProgressLine() {
  if (width_ > 0) std::fprintf(out_, "\r%*s\r", static_cast<int>(width_), "");
}

void ProgressLine::show(std::uint64_t bytes_done, std::uint64_t bytes_in_all) {
  const Seconds taken = Clock::now() - start_;
  if (out_ == nullptr || taken < next_ || bytes_done == 0) return;
  next_ = taken + Seconds(0.2);
  const double share = static_cast<double>(bytes_done) / static_cast<double>(bytes_in_all);
  const std::string text =
      fmt::format("{}: {:.0f}% of {}, {:.0f} s left", label_, 100 * share,
                  describe_bytes(bytes_in_all), taken.count() * (1 - share) / share);
  width_ = std::max(width_, text.size());
  std::fprintf(out_, "\r%-*s", static_cast<int>(width_), text.c_str());
  std::fflush(out_);
}

}  // namespace meshard::detail
