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

/// A context's connection to MPI. All its groups send on one communicator, each with its own tags
/// (see GroupChannel), and diagnostics have a second one. Any thread that may call MPI may use it.
///
/// Every message goes through here and is counted. MPI reuses the id of a freed communicator, so a
/// stray message of a failed context would reach a later one. The count shows when none is left.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  enum class Plane : std::uint8_t { data, control };

  /// A message that has arrived, and that no receive has matched yet.
  struct Arrival {
    int rank = 0;
    int tag = 0;
    std::size_t bytes = 0;
  };

  /// The communicators have the same ranks. Only `release` frees them.
  Endpoint(MPI_Comm data, MPI_Comm control);

  [[nodiscard]] MPI_Comm comm(Plane plane) const { return comms_[static_cast<int>(plane)]; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// A `synchronous` send completes only when its receive has started.
  void send(Plane plane, const void* data, std::size_t bytes, int rank, int tag,
            MPI_Request& request, bool synchronous = false);
  void receive(Plane plane, void* room, std::size_t bytes, int rank, int tag, MPI_Request& request);
  std::optional<Arrival> probe(Plane plane, int rank, int tag) const;

  /// Takes over a request that its owner will not wait for, and keeps `memory` until MPI is done
  /// with it. It makes no MPI call, so a destructor may call it on any thread.
  void abandon(MPI_Request& request, bool receives, std::shared_ptr<const void> memory) noexcept;

  /// Cancels the abandoned receives, and drops the abandoned requests that have completed.
  void reap();

  /// Ends this rank's use of the communicators. They are freed when all ranks have come here and
  /// all stray messages are discarded. With `all_are_coming`, it waits briefly for that. Otherwise
  /// it only gives this rank's last messages a moment to leave, and `poll_released` does the rest.
  void release(bool all_are_coming) noexcept;

  /// Advances the released endpoints of all contexts. It never waits.
  static void poll_released() noexcept;

 private:
  struct Abandoned {
    MPI_Request request = MPI_REQUEST_NULL;
    bool must_cancel = false;
    bool was_cancelled = false;
    std::shared_ptr<const void> memory;
  };

  static void prepare_for_finalize();
  /// Says whether the communicators have been freed.
  bool advance_release();
  void discard_arrivals(Plane plane);
  std::size_t abandoned_requests();

  std::array<MPI_Comm, 2> comms_;
  int rank_;
  int size_;
  /// Sends minus receives. Over all ranks, it adds up to the number of unmatched messages.
  std::atomic<std::int64_t> unmatched_ = 0;

  std::mutex mutex_;
  std::vector<Abandoned> abandoned_;

  // After `release`: the ranks add up their unmatched messages and their open requests.
  MPI_Request vote_ = MPI_REQUEST_NULL;
  std::array<std::int64_t, 2> totals_{};
  std::atomic<bool> is_freed_ = false;
};

}  // namespace meshard::detail
