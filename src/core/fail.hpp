#pragma once

#include <fmt/core.h>

#include <utility>

#include "core/printable.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Strings among the arguments are escaped and shortened.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, fmt::format_string<Args...> text,
                                                 Args&&... args) {
  throw Error(code, format_printable(text, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(fmt::format_string<Args...> text,
                                                   Args&&... args) {
  fail(ErrorCode::invalid_argument, text, std::forward<Args>(args)...);
}

/// The same error, whose message now starts with `prefix` and a colon.
Error prefixed(std::string_view prefix, const Error& error);

/// The same error, whose first line now ends with a semicolon and `suffix`.
Error suffixed(const Error& error, std::string_view suffix);

/// What an error says, without the tables that may follow.
inline std::string_view first_line(std::string_view message) {
  return message.substr(0, message.find('\n'));
}

/// The exception being handled, as an Error that can be stored or sent.
Error current_error();

}  // namespace meshard::detail
