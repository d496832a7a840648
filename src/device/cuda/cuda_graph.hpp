#pragma once

#include <set>

#include "device/cuda/cuda_stream.hpp"

namespace meshard::detail {

/// A CUDA graph that is being captured, or has been. Events work across its edges as they would
/// without it: a launch waits for the outside events that the captured work waited for, and the
/// events that this work recorded stand for the end of the launch.
class CudaGraph final : public Capture {
 public:
  /// Captures what `work` enqueues on the stream, and on streams that it forks from there.
  CudaGraph(std::shared_ptr<DeviceStream> stream, const std::function<void()>& work);
  ~CudaGraph() override;

  [[nodiscard]] CudaStream& stream() const override { return CudaStream::of(*stream_); }

  /// Whether the captured work has recorded the event so far.
  [[nodiscard]] bool has_recorded(const CudaEvent& event) const {
    return find<Marker>(&event) != nullptr;
  }

  /// Both say whether the event's use belongs to the graph. If not, the stream does it as usual.
  bool record(CudaEvent& event, const CudaStream& stream);
  bool wait(CudaEvent& event, const CudaStream& stream);

  /// The GPU must be current.
  void launch();

 private:
  void instantiate(const std::function<void()>& work);

  std::shared_ptr<DeviceStream> stream_;
  std::set<std::shared_ptr<CudaEvent>> awaited_;  ///< Those that were recorded outside.
  std::shared_ptr<Marker> end_ = std::make_shared<Marker>();
  std::shared_ptr<GraphHandle> handle_;
};

}  // namespace meshard::detail
