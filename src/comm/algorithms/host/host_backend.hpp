#pragma once

#include <optional>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/host/host_context.hpp"
#include "comm/algorithms/host/point_to_point.hpp"
#include "comm/algorithms/host/wait_timer.hpp"
#include "comm/algorithms/inter_node/inter_node_collectives.hpp"
#include "core/spin_lock.hpp"

namespace meshard::detail {

/// Runs a group's calls on the CPU, as tasks on host streams. The group's collectives run one at a
/// time, in the order of their numbers. Any thread may poll a task; it holds this backend's lock
/// meanwhile, which no other group shares.
class HostBackend final : public Backend {
 public:
  /// Collective.
  HostBackend(HostContext& context, const GroupServices& group);

  void launch(std::span<const TrackedCall> calls, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(const AllocationRequest& request) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order, DType dtype) override;
  void compare_calls() override;
  [[nodiscard]] std::optional<std::uint64_t> cancelled_receives() const override;

 private:
  template <class StoredCall>
  class CollectiveTask;
  template <class StoredCall>
  class PointToPointTask;

  /// For each member of this node: the start of its part of `channel_memory_`, plus `offset`. Empty
  /// if the group has no shared memory.
  [[nodiscard]] std::vector<std::byte*> parts(std::size_t offset) const;
  [[nodiscard]] std::unique_ptr<NodeChannel> make_node_channel() const;
  PointToPoint& point_to_point();
  std::shared_ptr<Allocation> shared_or_private(SharedMemory shared,
                                                const AllocationRequest& request);

  Progress poll(const TrackedCall& call, Poller poller);
  Progress poll(const TrackedCall& call, PointToPoint::Transfer& transfer, WaitTimer& timer,
                Poller poller);
  Coroutine start(const Call& call);
  void cancel(const TrackedCall& call, const Error& cause) noexcept;
  [[nodiscard]] bool may_call_mpi(Poller poller) const {
    return poller == Poller::caller || mpi_from_any_thread_;
  }
  bool has_timed_out(WaitTimer& timer, const TrackedCall& call, Poller poller);
  [[noreturn]] void report_timeout(const TrackedCall& call, const std::vector<int>& awaited) const;
  [[noreturn]] void report_failure(const TrackedCall& call, const Error& error,
                                   Poller poller) const;
  void announce_cancellation(const TrackedCall& call, const Error& cause) noexcept;
  void warn_of_no_overlap();

  HostContext& context_;
  GroupServices group_;
  const Members& members_;
  Watchdog& watchdog_;
  std::size_t chunk_bytes_;
  /// For each member of this node: its part of the node channel, and then its point-to-point rings.
  SharedMemory channel_memory_;
  Rounds rounds_;
  ZeroCopy zero_copy_;
  IntraNodeCollectives intra_node_;
  std::unique_ptr<InterNodeCollectives> inter_node_;  ///< Null for a group on one node.
  std::unique_ptr<PointToPoint> point_to_point_;      ///< Null until the first message.
  bool mpi_from_any_thread_;
  bool needs_mpi_;
  bool must_warn_of_no_overlap_;
  SpinLock lock_;
  WaitTimer timer_;
  CoroutineRunner runner_;
  std::uint64_t calls_done_ = 0;
  std::atomic<std::uint64_t> cancelled_balance_ = 0;
  std::atomic<bool> has_lost_other_calls_ = false;
};

}  // namespace meshard::detail
