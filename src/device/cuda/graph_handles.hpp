#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "device/cuda/check.hpp"

namespace meshard::detail {

/// An instantiated CUDA graph. Any thread may destroy it early.
class GraphHandle {
 public:
  explicit GraphHandle(cudaGraphExec_t graph) : graph_(graph) {}
  GraphHandle(const GraphHandle&) = delete;
  GraphHandle& operator=(const GraphHandle&) = delete;
  ~GraphHandle() { destroy(); }

  void launch(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (graph_ == nullptr) fail(ErrorCode::misuse, "a graph was launched after its context ended");
    check_cuda(cudaGraphLaunch(graph_, stream), "cudaGraphLaunch");
  }

  /// Launches that are under way go on.
  void destroy() noexcept {
    const std::lock_guard lock(mutex_);
    if (graph_ != nullptr) static_cast<void>(cudaGraphExecDestroy(std::exchange(graph_, nullptr)));
  }

 private:
  std::mutex mutex_;
  cudaGraphExec_t graph_;
};

/// A context's graphs. Ending or aborting an NCCL communicator waits until all graphs that use it
/// have been destroyed. Any thread may use this.
class GraphHandles {
 public:
  std::shared_ptr<GraphHandle> adopt(cudaGraphExec_t graph) {
    auto handle = std::make_shared<GraphHandle>(graph);
    const std::lock_guard lock(mutex_);
    std::erase_if(handles_, [](const auto& each) { return each.expired(); });
    handles_.push_back(handle);
    return handle;
  }

  [[nodiscard]] bool empty() {
    const std::lock_guard lock(mutex_);
    return handles_.empty();
  }

  void destroy_all() noexcept {
    std::unique_lock lock(mutex_);
    const std::vector all = std::exchange(handles_, {});
    lock.unlock();
    for (const std::weak_ptr<GraphHandle>& each : all) {
      if (const std::shared_ptr<GraphHandle> handle = each.lock()) handle->destroy();
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<GraphHandle>> handles_;
};

}  // namespace meshard::detail
