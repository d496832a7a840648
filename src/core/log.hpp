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
  Log(LogLevel level, int rank) : level_(level), rank_(rank) {}

  [[nodiscard]] bool shows(LogLevel level) const { return level <= level_; }

  /// A warning that this process has already written is left out.
  template <class... Args>
  void write(LogLevel level, fmt::format_string<Args...> text, Args&&... args) const {
    if (shows(level)) print(level, format_printable(text, std::forward<Args>(args)...));
  }

 private:
  void print(LogLevel level, const std::string& text) const;

  LogLevel level_ = LogLevel::off;
  int rank_ = 0;
};

}  // namespace meshard::detail
