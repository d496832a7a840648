#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/fail.hpp"
#include "meshard/c/status.h"
#include "meshard/caller.hpp"

// Where exceptions become statuses.

namespace meshard::capi {

inline meshard_status status_of(const Error& error) { return 1 + static_cast<int>(error.code()); }

/// Keeps the exception being handled as this thread's last error.
meshard_status keep_error(const char* function) noexcept;

/// This thread's last error, if it has had one.
std::optional<Error> last_error();

/// What meshard_set_caller was last given, which is then forgotten.
Caller take_caller() noexcept;

/// An argument that only C can get wrong. Its message gains the function's name.
class BadArgument : public Error {
 public:
  explicit BadArgument(const std::string& message) : Error(ErrorCode::invalid_argument, message) {}
};

/// The body of a function that returns a status. It may take the Caller.
template <class Body>
meshard_status guarded(const Body& body, const char* function = __builtin_FUNCTION()) noexcept {
  const Caller caller = take_caller();
  try {
    if constexpr (requires { body(caller); }) {
      body(caller);
    } else {
      body();
    }
    return MESHARD_OK;
  } catch (...) {
    return keep_error(function);
  }
}

/// The body of one that returns a value.
template <class Value, class Body>
Value or_else(Value failed, const Body& body,
              const char* function = __builtin_FUNCTION()) noexcept {
  try {
    return body();
  } catch (...) {
    keep_error(function);
    return failed;
  }
}

template <class T>
T* needed(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw BadArgument(fmt::format("`{}` is NULL", name));
  return pointer;
}

/// How many errors this thread has had.
std::uint64_t error_count() noexcept;

[[noreturn]] void fail_callback(std::string_view role, int result, bool has_had_error);

/// `call` runs one of the application's functions, and returns its result.
template <class Call>
void run_callback(std::string_view role, const Call& call) {
  const std::uint64_t errors = error_count();
  if (const int result = call(); result != 0) fail_callback(role, result, error_count() != errors);
}

}  // namespace meshard::capi

#define NEEDED(pointer) ::meshard::capi::needed(pointer, #pointer)
