#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <string_view>

#include "core/deadline.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Writes "error: ..." to stderr.
void print_error(std::string_view message);

/// MPI_Abort, after a pause in which the launcher can pass on the error message: MPICH's drops what
/// it has not read. The pause is longer if the message is another rank's to print.
[[noreturn]] void abort_job(bool has_printed);

/// Spreads the news that a rank is ending the job, and chooses one rank to say why.
/// Neither relies on any other rank answering. Any thread that may call MPI may use it.
class AbortProtocol {
 public:
  /// `comm` holds all ranks of the context, and serves no other collective.
  void open(MPI_Comm comm, int tag) {
    comm_ = comm;
    tag_ = tag;
  }

  /// Throws peer_failed once the news has reached this rank. Lets MPI progress.
  void throw_if_posted();

  [[noreturn]] void abort(const std::exception& error);

  /// The same for a process that cannot end in good order. It runs no exit handlers, since CUDA's
  /// may wait for a stuck GPU. Without MPI, this rank prints its error whatever the others do.
  [[noreturn]] void exit_at_once(const Error& error, bool may_call_mpi) noexcept;

 private:
  struct Notice {
    /// The lowest speaks: causes come before consequences, then low ranks before high.
    std::int64_t precedence = 0;
    std::array<char, 1016> text{};
  };

  struct Election {
    bool all_came = false;
    bool speaks = true;  ///< Whether this rank has printed its error.
  };

  Election print_on_one_rank(const std::exception& error);
  void read_notices();
  void spread(const Notice& notice);
  bool wait(MPI_Request& request, Seconds limit);

  std::mutex mutex_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int tag_ = 0;
  /// Each has precedence over those before it. They stay, because sends are never waited for.
  std::deque<Notice> notices_;
  std::int64_t speaker_ = 0;
};

}  // namespace meshard::detail
