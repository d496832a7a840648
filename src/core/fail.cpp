#include "core/fail.hpp"

#include <new>

namespace meshard::detail {

Error prefixed(std::string_view prefix, const Error& error) {
  return {error.code(), fmt::format("{}: {}", prefix, error.what()),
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
