#include "capi/boundary.hpp"

#include <utility>

namespace meshard::capi {
namespace {

thread_local Caller next_caller;
thread_local std::optional<Error> latest;
thread_local std::uint64_t errors = 0;

// Made in advance, since copying an Error takes no memory.
const Error kNoMemory(ErrorCode::out_of_memory, "out of memory");

static_assert(MESHARD_ERROR_INVALID_ARGUMENT == 1 + static_cast<int>(ErrorCode::invalid_argument) &&
              MESHARD_ERROR_NOT_FINITE == 1 + static_cast<int>(ErrorCode::not_finite));

Error handled_error(const char* function) {
  try {
    throw;
  } catch (const BadArgument& error) {
    return detail::prefixed(function, error);
  } catch (...) {
    return detail::current_error();
  }
}

}  // namespace

meshard_status keep_error(const char* function) noexcept {
  ++errors;
  try {
    return status_of(latest.emplace(handled_error(function)));
  } catch (...) {
    latest = kNoMemory;
    return MESHARD_ERROR_OUT_OF_MEMORY;
  }
}

std::optional<Error> last_error() { return latest; }

std::uint64_t error_count() noexcept { return errors; }

// The function has probably passed that error on, and this one is about to replace it.
void fail_callback(std::string_view role, int result, bool has_had_error) {
  detail::fail(ErrorCode::cancelled, "{} returned {}{}{}", role, result,
               has_had_error ? " after this error: " : "",
               has_had_error ? meshard_last_error() : "");
}

Caller take_caller() noexcept { return std::exchange(next_caller, {}); }

}  // namespace meshard::capi

const char* meshard_status_name(meshard_status status) {
  if (status == MESHARD_OK) return "ok";
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  return name_of(static_cast<meshard::ErrorCode>(status > 0 ? status - 1 : -1)).data();
}

const char* meshard_last_error(void) {
  return meshard::capi::latest ? meshard::capi::latest->what() : "";
}

void meshard_set_caller(const char* file, int line) {
  meshard::capi::next_caller = {file, static_cast<std::uint32_t>(std::max(line, 0))};
}
