#pragma once

#include <exception>
#include <mutex>
#include <optional>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/host/host_composer.hpp"
#include "comm/algorithms/host/host_context.hpp"
#include "comm/algorithms/host/neighbor_exchange.hpp"
#include "comm/algorithms/host/point_to_point.hpp"
#include "comm/algorithms/host/wait_timer.hpp"
#include "comm/algorithms/inter_node/inter_node_collectives.hpp"
#include "comm/algorithms/intra_node/node_eager.hpp"
#include "core/spin_lock.hpp"

namespace meshard::detail {

/// Runs a group's calls on the CPU, as tasks on host streams. The group's collectives run one at a
/// time, in the order of their numbers. Any thread may poll a task; it holds this backend's lock
/// meanwhile, which no other group shares.
class HostBackend final : public Backend {
 public:
  /// Collective.
  HostBackend(HostContext& context, const GroupServices& group);

  /// Runs a blocking call straight through if it is short, and returns whether it has ended.
  /// Otherwise `launch` must follow. It calls `enter` in any case, which returns the call's new
  /// Record, but if possible only while the call's message is on its way.
  template <class Enter>
  bool run_straight(const Call& call, const Enter& enter);

  [[gnu::noinline]] void launch(std::span<const TrackedCall> calls, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(const AllocationRequest& request) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order, DType dtype) override;
  void connect_neighbors(const NeighborPattern& pattern) override;
  [[nodiscard]] std::uint64_t late_balance() override;
  void compare_calls(bool may_call_mpi) override;
  [[nodiscard]] std::uint64_t uncompared_call() const override;
  [[nodiscard]] std::optional<std::uint64_t> cancelled_receives() const override;

 private:
  template <class StoredCall>
  class CollectiveTask;
  template <class StoredCall>
  class PointToPointTask;
  template <class StoredCall>
  class NeighborTask;

  /// What a member has if it shares memory with others of the group.
  struct OnNode {
    OnNode(const HostBackend& backend, SharedMemory block, const NodeLayout& layout);

    SharedMemory memory;
    NodeChannel channel;
    Rounds rounds;
    NodeEager eager;
    IntraNodeCollectives collectives;
  };

  /// Collective. Returns whether all nodes have their shared memory.
  bool connect_node();
  template <class Step, class Enter>
  bool run_straight(Step& step, const Call& call, const Enter& enter);
  template <class Enter>
  bool run_pairwise_straight(const Call& call, const Enter& enter);
  PointToPoint& point_to_point();
  std::shared_ptr<Allocation> shared_or_private(SharedMemory shared,
                                                const AllocationRequest& request,
                                                bool is_node_copy);

  Progress poll(const TrackedCall& call, Poller poller);
  Progress poll(const TrackedCall& call, PointToPoint::Transfer& transfer, WaitTimer& timer,
                Poller poller);
  Progress poll(const TrackedCall& call, WaitTimer& timer, Poller poller);
  bool is_met(WaitCondition& condition, const Call& call);
  Coroutine start(const Call& call);
  Coroutine compare(const Call& call);
  Composer& composer();
  void cancel(const TrackedCall& call, const Error& cause) noexcept;
  void finish_after_failure() noexcept;
  void abandon_messages(const Error& cause) noexcept;
  /// Returns once `held` has expired, which means that MPI has released the caller's buffers.
  void take_back_or_exit(const std::weak_ptr<const void>& held, const Error& cause) noexcept;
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
  StorePolicy stores_;
  ZeroCopy zero_copy_;
  bool nodes_share_memory_ = false;
  std::unique_ptr<OnNode> on_node_;
  /// Null if all members share memory, or if there is only one.
  std::unique_ptr<InterNodeCollectives> inter_node_;
  std::unique_ptr<PointToPoint> point_to_point_;  ///< Null until the first message.
  std::unique_ptr<HostComposer> composer_;        ///< Null until the first call that needs it.
  std::unique_ptr<NeighborExchange> neighbors_;
  bool mpi_from_any_thread_;
  bool must_warn_of_no_overlap_;
  SpinLock lock_;
  WaitTimer timer_;
  CoroutineRunner runner_;
  std::uint64_t calls_done_ = 0;
  // What `run_straight` leaves to the call's task.
  bool is_posted_ = false;
  std::exception_ptr early_failure_;
  std::atomic<std::uint64_t> cancelled_balance_ = 0;
  std::atomic<bool> has_lost_other_calls_ = false;
};

template <class Enter>
bool HostBackend::run_straight(const Call& call, const Enter& enter) {
  if (is_pairwise(call.collective) && call.collective != Collective::neighbor_exchange)
    return run_pairwise_straight(call, enter);
  const Algorithm algorithm = algorithm_for(call);
  if (algorithm == Algorithm::node_eager) return run_straight(on_node_->eager, call, enter);
  if (algorithm == Algorithm::pair_exchange) return run_straight(*inter_node_->pair(), call, enter);
  enter();
  return false;
}

template <class Enter>
bool HostBackend::run_pairwise_straight(const Call& call, const Enter& enter) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  const bool is_sent =
      lock && point_to_point_ && failure() == nullptr && point_to_point_->send_at_once(call);
  Record& record = enter();
  if (!is_sent) return false;
  FlightRecorder::start(record);
  context_.services.engine->unpark();
  if (!point_to_point_->receive_at_once(call)) return false;
  watchdog_.recorder().finish(record, {});
  return true;
}

// The steps of run_eagerly, for as long as each wait is over within its spins.
template <class Step, class Enter>
bool HostBackend::run_straight(Step& step, const Call& call, const Enter& enter) {
  const EagerCall eager(call, members_);
  const std::unique_lock lock(lock_, std::try_to_lock);
  bool is_posted = false;
  try {
    if (lock && call.number == calls_done_ + 1 && failure() == nullptr &&
        step.room().await_ready()) {
      step.post(eager);
      is_posted = true;
    }
  } catch (const Error&) {
    early_failure_ = std::current_exception();
  }
  Record& record = enter();
  if (!is_posted) return false;
  is_posted_ = true;
  FlightRecorder::start(record);
  context_.services.engine->unpark();
  eager.copy_own();
  try {
    if (!step.arrival(eager).await_ready()) return false;
  } catch (const Error&) {
    early_failure_ = std::current_exception();
    return false;
  }
  step.read(eager);
  is_posted_ = false;
  ++calls_done_;
  watchdog_.recorder().finish(record, {});
  return true;
}

}  // namespace meshard::detail
