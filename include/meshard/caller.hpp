#pragma once

#include <cstdint>

namespace meshard {

/// The source line that errors and the flight recorder give for a call. A wrapper of yours can take
/// `Caller caller = Caller::current()` and pass it on, so that they name its callers instead.
class Caller {
 public:
  Caller() = default;

  /// `file` must last as long as the context.
  Caller(const char* file, std::uint32_t line) noexcept
      : file_(file != nullptr ? file : ""), line_(line) {}

  [[nodiscard]] static Caller current(const char* file = __builtin_FILE(),
                                      std::uint32_t line = __builtin_LINE()) noexcept {
    return {file, line};
  }

  [[nodiscard]] const char* file_name() const noexcept { return file_; }
  [[nodiscard]] std::uint32_t line() const noexcept { return line_; }

 private:
  const char* file_ = "";
  std::uint32_t line_ = 0;
};

}  // namespace meshard
