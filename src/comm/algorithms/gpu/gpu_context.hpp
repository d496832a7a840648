#pragma once

#include <memory>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/services.hpp"

namespace meshard::detail {

/// A call that stands for the work of its group in one launch of a CUDA graph.
struct ReplayedCall {
  Backend* backend = nullptr;
  const TrackedCall* call = nullptr;
};

/// A context's GPU and its NCCL communicators, behind a header that needs neither CUDA nor NCCL.
/// `make_backend` and `free_unused_communicators` need the set-up lock. Any thread may call the
/// rest.
class GpuContext {
 public:
  GpuContext() = default;
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;
  virtual ~GpuContext() = default;

  [[nodiscard]] virtual int gpu() const = 0;
  virtual AnyDevice& device() = 0;

  /// Collective over the group. It starts NCCL only if no earlier group has the same ranks.
  virtual std::unique_ptr<Backend> make_backend(const GroupServices& group) = 0;

  /// Collective over the ranks of `setup`. Destroys each communicator whose ranks all take part in
  /// this call and have all stopped using it, apart from the few that were used last. Destroying
  /// one is collective in NCCL, so dropping a group cannot do it.
  virtual void free_unused_communicators(Bootstrap& setup) = 0;

  /// Whether a group of these members registers its symmetric buffers as NCCL windows, or only
  /// locally.
  [[nodiscard]] virtual bool uses_windows(const Members& members) const = 0;

  /// Captures what `work` enqueues, and waits until the other ranks are known to have captured the
  /// same calls.
  virtual std::unique_ptr<Capture> capture(std::shared_ptr<DeviceStream> stream,
                                           const std::function<void()>& work) = 0;

  /// `graph` is from `capture`. It is ordered, compared and given a deadline as its calls say.
  virtual void launch_graph(Capture& graph, std::span<const ReplayedCall> calls) = 0;

  /// Waits until all calls have finished and are known to match the other ranks', or have failed.
  virtual void drain() noexcept = 0;

  /// Fails the GPU and aborts all its communicators.
  virtual void cancel(const Error& cause) noexcept = 0;

  /// The error that has failed the GPU, and all groups with it.
  [[nodiscard]] virtual const Error* failure() const = 0;

  /// `together` means that all ranks are making this call and are idle; the communicators are then
  /// destroyed collectively. Otherwise they are aborted, without waiting for other ranks.
  virtual void close(bool together) noexcept = 0;

  /// Whether ncclCommAbort is still running after `close`. This object must then stay alive.
  [[nodiscard]] virtual bool is_aborting() const = 0;
};

/// Collective. If any rank has no GPU of its own, all throw the same error.
std::unique_ptr<GpuContext> open_gpu(const RankServices& services, Bootstrap& everyone);

}  // namespace meshard::detail
