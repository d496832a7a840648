#include "core/fail.hpp"

#include <array>
#include <new>

std::string_view meshard::name_of(ErrorCode code) noexcept {
  constexpr std::array<std::string_view, 14> kCodes = {
      "invalid_argument", "misuse",        "mismatch", "timeout",   "peer_failed",
      "cancelled",        "out_of_memory", "io",       "bad_file",  "mpi",
      "unavailable",      "cuda",          "nccl",     "not_finite"};
  static_assert(kCodes.size() == static_cast<std::size_t>(ErrorCode::not_finite) + 1);
  const auto index = static_cast<std::size_t>(code);
  return index < kCodes.size() ? kCodes[index] : "an unknown error";
}

namespace meshard::detail {

Error prefixed(std::string_view prefix, const Error& error) {
  return {error.code(), format_printable("{}: {}", prefix, error.what()),
          std::string(error.flight_record())};
}

Error suffixed(const Error& error, std::string_view suffix) {
  std::string message = error.what();
  message.insert(first_line(message).size(), fmt::format("; {}", suffix));
  return {error.code(), message, std::string(error.flight_record())};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::cancelled, error.what()};
  } catch (...) {
    return {ErrorCode::cancelled, "an exception that is no std::exception"};
  }
}

}  // namespace meshard::detail
