#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <string>
#include <utility>

#include "meshard/context_options.hpp"

namespace meshard::detail {

/// Writes lines to stderr, if the user asked for them. Any thread may use it.
class Log {
 public:
  Log() = default;
  Log(LogLevel level, int rank) : level_(level), rank_(rank) {}

  [[nodiscard]] bool shows(LogLevel level) const { return level <= level_; }

  template <class... Args>
  void write(LogLevel level, fmt::format_string<Args...> text, Args&&... args) const {
    if (!shows(level)) return;
    // One write a line, so that the lines of different ranks do not mix.
    const std::string line = fmt::format("meshard: rank {}: {}\n", rank_,
                                         fmt::format(text, std::forward<Args>(args)...));
    std::fputs(line.c_str(), stderr);
  }

 private:
  LogLevel level_ = LogLevel::off;
  int rank_ = 0;
};

}  // namespace meshard::detail
