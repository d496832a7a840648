#pragma once

#include <fmt/core.h>

#include <utility>

#include "meshard/error.hpp"

namespace meshard::detail {

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(code, fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> text, Args&&... args) {
  fail(ErrorCode::invalid_argument, text, std::forward<Args>(args)...);
}

/// The exception being handled, as an Error that can be stored or sent.
Error current_error();

}  // namespace meshard::detail
