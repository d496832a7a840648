#pragma once

#include <memory>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/services.hpp"

namespace meshard::detail {

/// A context's GPU and its NCCL communicators, behind a header that needs neither CUDA nor NCCL.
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

  /// Collective over the bootstrap's ranks. Destroys the communicators whose ranks are all among
  /// those and have all stopped using them, apart from the latest few. NCCL cannot free one
  /// locally.
  virtual void free_unused_communicators(Bootstrap& setup) = 0;

  /// Whether such a group registers its symmetric buffers as NCCL's windows, or only locally.
  [[nodiscard]] virtual bool uses_windows(const Members& members) const = 0;

  /// Waits until all calls have finished and are known to match the other ranks', or have failed.
  virtual void drain() noexcept = 0;

  /// Fails the GPU and aborts all its communicators.
  virtual void cancel(const Error& cause) noexcept = 0;

  /// The error that has failed the GPU, and all groups with it.
  [[nodiscard]] virtual const Error* failure() const = 0;

  /// With `together`, all ranks are here and idle. Without, it does not wait for them.
  virtual void close(bool together) noexcept = 0;

  /// Whether an abort of NCCL's is still running after `close`. This object must then stay alive.
  [[nodiscard]] virtual bool is_aborting() const = 0;
};

/// Collective. If any rank has no GPU of its own, all throw the same error.
std::unique_ptr<GpuContext> open_gpu(const RankServices& services, Bootstrap& everyone);

}  // namespace meshard::detail
