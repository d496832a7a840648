#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "comm/bootstrap/endpoint.hpp"
#include "core/deadline.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Writes "error: ..." to stderr.
void print_error(std::string_view message);

/// Calls MPI_Abort after a pause, in which the launcher can forward the error message: MPICH's
/// launcher drops output that it has not read. The pause is longer if another rank prints the
/// message.
[[noreturn]] void abort_job(bool has_printed);

/// Ends the job with one error message. It tells all ranks that the job is ending, and elects one
/// rank to print the cause. Both work even if some ranks never answer. Any thread that may call MPI
/// may use it.
class AbortProtocol {
 public:
  /// The election must be the only collective on the endpoint's control communicator. `self_label`
  /// names this rank in the message.
  void open(std::shared_ptr<Endpoint> endpoint, int tag, std::string self_label) {
    endpoint_ = std::move(endpoint);
    tag_ = tag;
    self_label_ = std::move(self_label);
  }

  /// Until this is called, `throw_if_aborting` leaves the other ranks' notices unread.
  void start_reading() {
    const std::lock_guard lock(mutex_);
    is_reading_ = true;
  }

  /// Throws peer_failed once another rank's abort notice has arrived. Lets MPI progress.
  void throw_if_aborting();

  /// Exits with a failure status: through MPI_Finalize if all ranks of the job take part in the
  /// election, and otherwise through MPI_Abort.
  [[noreturn]] void abort(const std::exception& error);

  /// Like `abort`, for a process that cannot shut down cleanly. It runs no exit handlers, since
  /// CUDA's may wait for a stuck GPU. Without `may_call_mpi` there is no election, and this rank
  /// prints its error whatever the others do.
  [[noreturn]] void exit_at_once(const Error& error, bool may_call_mpi) noexcept;

 private:
  struct Notice {
    /// The rank with the lowest value prints: causes come before consequences, and then low ranks
    /// before high ones.
    std::int64_t precedence = 0;
    std::array<char, 1016> text{};
  };

  struct Election {
    bool all_arrived = false;
    bool has_printed = true;
  };

  Election print_on_one_rank(const std::exception& error);
  void read_notices();
  void spread(const Notice& notice);
  bool wait(MPI_Request& request, Seconds limit);

  std::mutex mutex_;
  std::shared_ptr<Endpoint> endpoint_;
  std::string self_label_;
  int tag_ = 0;
  bool is_reading_ = false;
  /// The notice with the lowest `precedence` so far, or null.
  std::shared_ptr<const Notice> best_notice_;
  std::int64_t reporter_ = 0;  ///< The election's buffer: the lowest `precedence` of all ranks.
};

}  // namespace meshard::detail
