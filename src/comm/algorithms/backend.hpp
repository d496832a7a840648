#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "comm/algorithms/selection.hpp"
#include "comm/descriptors/call.hpp"
#include "comm/diagnostics/tracked_call.hpp"
#include "device/device.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// What lies behind a group's front door: one implementation per kind of device.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] Algorithm algorithm_for(const Call& call) const {
    return select_algorithm(call, shape_);
  }

  /// Runs a checked call in stream order, and in the order of call numbers among the group's calls.
  virtual void launch(const TrackedCall& call, DeviceStream& stream) = 0;

  /// Collective. Zeroed memory that collectives are fastest on. See AllocateOptions.
  virtual std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric) = 0;

  /// Collective, with one count. For the outputs of shared_gather: ranks may share its memory, so
  /// only that call writes to it.
  virtual std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) = 0;

  /// Collective. Does now what sums in that order, on streams, would block or allocate for.
  virtual void prepare(SumOrder order) = 0;

  /// Local, when all members are idle. Throws if calls that were not compared yet differ.
  virtual void compare_calls() {}

  /// Local. The context is ending, and MPI still works. With `together`, all ranks are idle.
  virtual void close(bool together) noexcept = 0;

  /// The first error of a launched call, after which the ranks are out of step for good.
  [[nodiscard]] const Error* failure() const {
    // Acquire pairs with set_failure, which the progress thread may have run.
    return failed_.load(std::memory_order_acquire) && failure_ ? &*failure_ : nullptr;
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
