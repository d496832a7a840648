#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace gpt2 {

template <class... Args>
[[noreturn]] void bad_input(fmt::format_string<Args...> text, Args&&... args) {
  throw std::runtime_error(fmt::format(text, std::forward<Args>(args)...));
}

}  // namespace gpt2
