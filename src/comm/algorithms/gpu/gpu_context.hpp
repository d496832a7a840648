#pragma once

#include <memory>

#include "comm/algorithms/backend.hpp"
#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "meshard/context.hpp"

namespace meshard::detail {

class Runtime;

/// All that a context knows of its GPU and NCCL.
class GpuContext {
 public:
  GpuContext() = default;
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;
  virtual ~GpuContext() = default;

  [[nodiscard]] virtual int gpu() const = 0;
  virtual AnyDevice& device() = 0;

  /// Collective over the members.
  virtual std::unique_ptr<Backend> connect(const Members& members, Bootstrap& setup) = 0;

  /// Whether such a group registers its symmetric buffers as NCCL's windows, or only locally.
  [[nodiscard]] virtual bool uses_windows(const Members& members) const = 0;

  /// Waits until all calls have finished and are known to match the other ranks', or have failed.
  virtual void drain() noexcept = 0;

  /// The error that has failed the GPU, and all groups with it.
  [[nodiscard]] virtual const Error* failure() const = 0;

  /// With `together`, all ranks are here and idle. Without, it does not wait for them.
  virtual void close(bool together) noexcept = 0;
};

/// Collective. If any rank has no GPU of its own, all throw the same error.
std::unique_ptr<GpuContext> open_gpu(Runtime& runtime, Bootstrap& everyone);

/// cuda::wrap and cuda::native, for code that has no CUDA headers.
Stream wrap_cuda_stream(const Context& context, void* stream, const std::string& name);
void* native_cuda_stream(const Stream& stream);

}  // namespace meshard::detail
