#pragma once

#include <cstdint>
#include <cstdio>
#include <string>

#include "core/deadline.hpp"

namespace meshard::detail {

/// stderr, if it is a terminal or mpirun passes it on to one. Otherwise null.
std::FILE* terminal();

/// One line that is rewritten as long work goes on, and wiped at its end.
class ProgressLine {
 public:
  /// Shows nothing without `out`, or before the work has taken `quiet`.
  ProgressLine(std::FILE* out, std::string label, Seconds quiet = Seconds(1))
      : out_(out), label_(std::move(label)), next_(quiet) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(std::uint64_t bytes_done, std::uint64_t bytes_in_all);

 private:
  std::FILE* out_;
  std::string label_;
  Seconds next_;
  Clock::time_point start_ = Clock::now();
  std::size_t width_ = 0;
};

}  // namespace meshard::detail
