#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include "core/printable.hpp"
#include "meshard/context_options.hpp"

namespace meshard::detail {

/// Writes lines to stderr, as far as the user's level asks for them. Any thread may use it.
class Log {
 public:
  Log() = default;
  /// `speaker` starts each line, as in "rank 3".
  Log(LogLevel level, std::string speaker) : level_(level), speaker_(std::move(speaker)) {}

  [[nodiscard]] bool shows(LogLevel level) const { return level <= level_; }

  /// A warning that this process has already written is left out.
  template <class... Args>
  void write(LogLevel level, fmt::format_string<Args...> text, Args&&... args) const {
    if (shows(level)) print(level, format_printable(text, std::forward<Args>(args)...));
  }

 private:
  void print(LogLevel level, const std::string& text) const;

  LogLevel level_ = LogLevel::off;
  std::string speaker_;
};

}  // namespace meshard::detail
