#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "comm/algorithms/selection.hpp"
#include "comm/descriptors/allocation_request.hpp"
#include "comm/diagnostics/tracked_call.hpp"
#include "device/device.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Runs one group's calls on one kind of device: HostBackend or GpuBackend. One thread at a time
/// may launch calls. Destroying a backend is local, makes no MPI call, and may happen on any
/// thread.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] Algorithm algorithm_for(const Call& call) const {
    return select_algorithm(call, shape_);
  }

  /// Runs checked calls in stream order, and collectives also in the order of their numbers.
  /// `calls` holds one call, except on a GPU, where it may hold several sends and receives that
  /// form one NCCL group.
  virtual void launch(std::span<const TrackedCall> calls, DeviceStream& stream) = 0;

  /// Collective. Zeroed memory on which collectives are fastest.
  virtual std::shared_ptr<Allocation> allocate(const AllocationRequest& request) = 0;

  /// Collective; all ranks give the same count. Memory for the output of a shared_gather. The ranks
  /// of a node may get one shared copy, so any other write to it needs a barrier of those ranks
  /// before and after it.
  virtual std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) = 0;

  /// Collective. Makes the connections and allocations that gathers need, and sums of that dtype in
  /// that order, so that enqueuing those calls later neither waits nor allocates.
  virtual void prepare(SumOrder order, DType dtype) = 0;

  /// Collective, and once for a group. Makes all that its neighbor_exchange needs.
  virtual void connect_neighbors(const NeighborPattern& /*pattern*/) {}

  /// Local, when this rank has no pending call. Compares the peers' signatures that arrived after
  /// this rank had left its last calls, and throws if one differs.
  virtual void compare_calls(bool /*may_call_mpi*/) {}

  /// A hash of the last call, if `compare_calls` may be unable to compare it. It is equal on all
  /// members if their calls match.
  [[nodiscard]] virtual std::uint64_t uncompared_call() const { return 0; }

  /// The first error of a launched call, after which the ranks are out of step for good.
  [[nodiscard]] const Error* failure() const {
    // Acquire pairs with set_failure, which the progress thread may have run.
    return failed_.load(std::memory_order_acquire) && failure_ ? &*failure_ : nullptr;
  }

  /// What Call::balance has left out, for the receives that have finished.
  [[nodiscard]] virtual std::uint64_t late_balance() { return 0; }

  /// If the backend has failed only because receives were cancelled, which spoils no result: the
  /// sum of their Call::balance.
  [[nodiscard]] virtual std::optional<std::uint64_t> cancelled_receives() const {
    return std::nullopt;
  }

 protected:
  void set_shape(const GroupShape& shape) { shape_ = shape; }

  /// Keeps the first cause. Not for two threads at once.
  void set_failure(const Error& cause) noexcept {
    if (failure_) return;
    failure_ = cause;
    failed_.store(true, std::memory_order_release);
  }

 private:
  GroupShape shape_;
  std::optional<Error> failure_;
  std::atomic<bool> failed_ = false;
};

}  // namespace meshard::detail
