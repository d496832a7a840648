#pragma once

#include <optional>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/host/point_to_point.hpp"
#include "comm/algorithms/inter_node/inter_node_collectives.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "comm/transports/shm/pool.hpp"
#include "core/log.hpp"

namespace meshard::detail {

class Runtime;

/// A group's calls on the CPU, as tasks on host streams. Its collectives run one at a time, in the
/// order of their numbers.
class HostBackend final : public Backend {
 public:
  /// Collective.
  HostBackend(Runtime& runtime, const Members& members, Bootstrap& setup);

  void launch(const TrackedCall& call, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order) override;
  void compare_calls() override { rounds_.catch_up(); }
  void close(bool together) noexcept override;

 private:
  template <class StoredCall>
  class CollectiveTask;
  template <class StoredCall>
  class PairwiseTask;

  /// Times the waits of a call. Each starts after a few polls, since a short one has no time for
  /// the clock.
  class WaitTimer {
   public:
    WaitTimer(Seconds limit, int untimed_polls) : deadline_(limit), untimed_polls_(untimed_polls) {}

    /// After a poll that found nothing.
    [[nodiscard]] bool is_over();
    void end_wait() {
      if (polls_ > untimed_polls_) add_wait();
      polls_ = 0;
    }

    [[nodiscard]] Seconds present_wait() const { return deadline_.waited(); }
    [[nodiscard]] Clock::duration take_total() { return std::exchange(total_, {}); }

   private:
    void add_wait();

    Deadline deadline_;
    Clock::duration total_{};
    int untimed_polls_;
    int polls_ = 0;
  };

  void warn_of_no_overlap();
  Progress poll(const TrackedCall& call, Poller poller);
  Progress poll(const TrackedCall& call, PointToPoint::Transfer& transfer, WaitTimer& timer,
                Poller poller);
  Coroutine start(const TrackedCall& call);
  void cancel(const TrackedCall& call, const Error& cause) noexcept;
  [[nodiscard]] bool may_call_mpi(Poller poller) const {
    return poller == Poller::caller || mpi_from_any_thread_;
  }
  bool has_run_out(WaitTimer& timer, const TrackedCall& call, Poller poller);
  [[noreturn]] void report_timeout(const TrackedCall& call, const std::vector<int>& awaited) const;
  [[noreturn]] void report_failure(const TrackedCall& call, const Error& error,
                                   Poller poller) const;

  const Members& members_;
  Engine& engine_;
  Watchdog& watchdog_;
  const Windows& windows_;
  const Log& log_;
  Seconds timeout_;
  int untimed_polls_;
  Neighbourhood neighbourhood_;
  Pool pool_;
  std::vector<std::byte*> parts_;  ///< By neighbour; empty without shared memory.
  Rounds rounds_;
  ZeroCopy zero_copy_;
  IntraNodeCollectives node_;
  std::optional<InterNodeCollectives> inter_node_;
  PointToPoint point_to_point_;
  bool mpi_from_any_thread_;
  bool needs_mpi_;
  bool must_warn_of_no_overlap_;
  WaitTimer timer_;
  CoroutineRunner runner_;
  std::uint64_t calls_done_ = 0;
};

}  // namespace meshard::detail
