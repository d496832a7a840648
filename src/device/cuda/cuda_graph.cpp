#include "device/cuda/cuda_graph.hpp"

namespace meshard::detail {
namespace {

/// A stream's capture, which ends with this object at the latest.
class StreamCapture {
 public:
  // Relaxed, because meshard keeps asking for the events of earlier calls.
  explicit StreamCapture(cudaStream_t stream) : stream_(stream) {
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed),
               "cudaStreamBeginCapture");
  }
  StreamCapture(const StreamCapture&) = delete;
  StreamCapture& operator=(const StreamCapture&) = delete;

  ~StreamCapture() {
    if (stream_ != nullptr && end() != cudaSuccess) static_cast<void>(cudaGetLastError());
    if (graph != nullptr) static_cast<void>(cudaGraphDestroy(graph));
  }

  cudaError_t end() { return cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph); }

  cudaGraph_t graph = nullptr;

 private:
  cudaStream_t stream_;
};

}  // namespace

CudaGraph::CudaGraph(std::shared_ptr<DeviceStream> stream, const std::function<void()>& work)
    : stream_(std::move(stream)) {
  CudaDevice& device = CudaStream::of(*stream_).owner();
  device.begin_capture(*this);
  const auto end_capture = [&] {
    device.end_capture();
    run(&Hooks::undo);
  };
  try {
    instantiate(work);
  } catch (...) {
    end_capture();
    throw;
  }
  end_capture();
}

// Before the base lets go of the memory and the communicators that the graph uses.
CudaGraph::~CudaGraph() { handle_.reset(); }

void CudaGraph::instantiate(const std::function<void()>& work) {
  const CudaStream& origin = CudaStream::of(*stream_);
  StreamCapture capture(origin.native());
  work();
  run(&Hooks::finish);
  const cudaError_t status = capture.end();
  if (status == cudaErrorStreamCaptureUnjoined) {
    take_error(status);
    fail(ErrorCode::misuse,
         "a capture ended with work on another stream that stream \"{}\" has not waited for; "
         "record an event behind that work, and make the stream wait for it",
         origin.name());
  }
  check_cuda(status, "capturing a CUDA graph");
  cudaGraphExec_t graph = nullptr;
  // Without the flag, the collectives would lose their streams' priority.
  check_cuda(
      cudaGraphInstantiateWithFlags(&graph, capture.graph, cudaGraphInstantiateFlagUseNodePriority),
      "cudaGraphInstantiateWithFlags");
  handle_ = origin.owner().graphs()->adopt(graph);
}

bool CudaGraph::record(CudaEvent& event, const CudaStream& stream) {
  if (!stream.is_captured()) return false;
  state<Marker>(&event).record(stream.native());
  // As a hook, so that the event answers for the deferred checks that were captured before it, and
  // not for later ones.
  add({.after_launch = [this, recorded = event.shared_from_this()] {
    recorded->latest_ = end_;
    recorded->recorded_ = {this->stream().native(), Clock::now()};
  }});
  return true;
}

bool CudaGraph::wait(CudaEvent& event, const CudaStream& stream) {
  if (const Marker* inside = find<Marker>(&event)) {
    inside->hold_back(stream.native());
    return true;
  }
  if (!stream.is_captured()) return false;
  awaited_.insert(event.shared_from_this());
  return true;
}

void CudaGraph::launch() {
  cudaStream_t native = stream().native();
  for (const std::shared_ptr<CudaEvent>& event : awaited_) event->latest_->hold_back(native);
  handle_->launch(native);
  end_->record(native);
}

}  // namespace meshard::detail
