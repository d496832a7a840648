#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>
#include <string_view>

// Names and paths come from users' files, and must not steer a terminal or flood a log.

namespace meshard::detail {

inline constexpr std::size_t kLongestPrinted = 1000;

/// The text with control characters and stray bytes written as \xNN, and without its middle if it
/// has more than `longest` bytes.
std::string printable(std::string_view text, std::size_t longest = kLongestPrinted);

/// The same for each line of a message.
std::string printable_lines(std::string_view message);

template <class Value>
Value as_printed(Value value) {
  return value;
}
inline std::string as_printed(const std::string& text) { return printable(text); }
inline std::string as_printed(std::string_view text) { return printable(text); }
/// These are literals, or the messages of other errors, which may have several lines.
inline std::string as_printed(const char* message) { return printable_lines(message); }

/// fmt::format, with every string argument made printable.
template <class... Args>
std::string format_printable(fmt::string_view text, const Args&... args) {
  return [&](const auto&... printed) {
    return fmt::vformat(text, fmt::make_format_args(printed...));
  }(as_printed(args)...);
}

}  // namespace meshard::detail
