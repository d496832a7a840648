#pragma once

#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/deadline.hpp"

namespace meshard::detail {

/// A context's connection to MPI. All groups of the context send on one communicator (the data
/// plane), each with its own tags: see GroupChannel. Diagnostics use a second communicator (the
/// control plane). Any thread that may call MPI may use it.
///
/// The endpoint counts every send and receive. MPI reuses the id of a freed communicator, so an
/// unmatched message of a failed context could reach a later context. The communicators are freed
/// only when the counts show that no such message is left.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  enum class Plane : std::uint8_t { data, control };

  /// A message that has arrived, and that no receive has matched yet.
  struct Arrival {
    int rank = 0;
    int tag = 0;
    std::size_t bytes = 0;
  };

  /// Both communicators have the same ranks. `release` frees them; the destructor does not.
  Endpoint(MPI_Comm data, MPI_Comm control);

  [[nodiscard]] MPI_Comm comm(Plane plane) const { return comms_[static_cast<int>(plane)]; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// A `synchronous` send completes only when its receive has started.
  void send(Plane plane, const void* data, std::size_t bytes, int rank, int tag,
            MPI_Request& request, bool synchronous = false);
  void receive(Plane plane, void* buffer, std::size_t bytes, int rank, int tag,
               MPI_Request& request);
  std::optional<Arrival> probe(Plane plane, int rank, int tag) const;

  /// Takes over a request that its owner will not wait for, and keeps `memory` until MPI is done
  /// with it. With `receives`, the next `reap` cancels the request. This makes no MPI call, so a
  /// destructor may call it on any thread.
  void abandon(MPI_Request& request, bool receives, std::shared_ptr<const void> memory) noexcept;

  /// The same for a receive whose message is still to come, which only `release` cancels.
  void abandon_expected(MPI_Request& request, std::shared_ptr<const void> memory) noexcept;

  /// Cancels the abandoned receives, and drops the abandoned requests that have completed.
  void reap();

  /// Ends this rank's use of the communicators. They are freed once all ranks have called this and
  /// all unmatched messages have been discarded. With `all_are_coming`, this call waits up to two
  /// seconds for that. Otherwise it only waits briefly for this rank's last messages to leave.
  /// Later calls of `poll_released` do whatever remains.
  void release(bool all_are_coming) noexcept;

  /// Advances the release of all endpoints in this process that are not freed yet. Never waits.
  static void poll_released() noexcept;

 private:
  struct Abandoned {
    MPI_Request request = MPI_REQUEST_NULL;
    bool must_cancel = false;
    bool is_expected = false;
    bool was_cancelled = false;
    std::shared_ptr<const void> memory;
  };

  static void prepare_for_finalize();
  /// Returns whether the communicators have been freed.
  bool advance_release();
  void stop_expecting();
  void discard_arrivals(Plane plane);
  std::size_t abandoned_requests();

  std::array<MPI_Comm, 2> comms_;
  int rank_;
  int size_;
  /// This rank's sends minus its receives. Once no receive is pending, the sum over all ranks is
  /// the number of unmatched messages.
  std::atomic<std::int64_t> unmatched_ = 0;

  std::mutex mutex_;
  std::vector<Abandoned> abandoned_;

  // After `release`: an MPI_Iallreduce that adds up the ranks' `unmatched_` and abandoned requests.
  MPI_Request vote_ = MPI_REQUEST_NULL;
  std::array<std::int64_t, 2> totals_{};
  std::atomic<bool> is_freed_ = false;
};

}  // namespace meshard::detail
