#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "meshard/version.h"

namespace meshard {

enum class ErrorCode {
  invalid_argument,  ///< The call was refused before it did anything.
  misuse,            ///< The call is not allowed at this point.
  mismatch,          ///< Ranks disagree on what they are doing.
  timeout,           ///< A rank did not arrive before the deadline.
  peer_failed,       ///< Another rank gave up; its error is the cause.
  cancelled,         ///< Enqueued work was dropped because its stream failed or was unwound.
  out_of_memory,
  io,           ///< A file could not be opened, read or written.
  bad_file,     ///< A file was read, but does not hold what it must.
  mpi,          ///< An MPI call failed.
  unavailable,  ///< CUDA was asked for, but a rank has no GPU, driver or build for it.
  cuda,         ///< A CUDA call failed, or earlier work on the GPU did.
  nccl,         ///< NCCL reported an error.
  not_finite,   ///< An optimizer's step changed nothing, because a gradient is NaN or infinite.
};

/// The enumerator's own name, such as "timeout".
[[nodiscard]] MESHARD_API std::string_view name_of(ErrorCode code) noexcept;

/// The one exception type that meshard throws, besides std::bad_alloc.
///
/// The first line of what() says it all. After an error that leaves ranks out of step, more lines
/// show where the ranks are, and this rank's last operations.
class MESHARD_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Error(ErrorCode code, const std::string& message, std::string flight_record)
      : std::runtime_error(message),
        code_(code),
        flight_record_(std::make_shared<const std::string>(std::move(flight_record))) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

  /// Context::flight_record() as it stood, for an error of a call that had begun. Else empty.
  [[nodiscard]] std::string_view flight_record() const noexcept {
    return flight_record_ ? std::string_view(*flight_record_) : std::string_view();
  }

 private:
  ErrorCode code_;
  std::shared_ptr<const std::string> flight_record_;
};

}  // namespace meshard
