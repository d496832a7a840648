#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <memory>

#include <exception>
#include <mutex>
#include <string>
#include <string_view>

#include "comm/bootstrap/endpoint.hpp"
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
  /// The election is the only collective on the endpoint's control communicator. `speaker` names
  /// this rank in the message.
  void open(std::shared_ptr<Endpoint> endpoint, int tag, std::string speaker) {
    endpoint_ = std::move(endpoint);
    tag_ = tag;
    own_label_ = std::move(speaker);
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
  std::shared_ptr<Endpoint> endpoint_;
  std::string own_label_;
  int tag_ = 0;
  /// The notice with the highest precedence so far, or null.
  std::shared_ptr<const Notice> leading_;
  std::int64_t speaker_ = 0;
};

}  // namespace meshard::detail
