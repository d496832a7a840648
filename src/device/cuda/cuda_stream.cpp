#include "device/cuda/cuda_stream.hpp"

#include <thread>

#include "device/cuda/cuda_graph.hpp"

namespace meshard::detail {
namespace {

constexpr Seconds kLongestWaitWhileUnwinding{1.0};

cudaStream_t create_stream(const CudaDevice& device, Priority priority) {
  const OnGpu current = device.use();
  int lowest = 0;
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
             "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                          priority == Priority::high ? highest : lowest),
             "cudaStreamCreateWithPriority");
  return stream;
}

}  // namespace

void CudaEvent::refuse_if_captured() const {
  const CudaGraph* graph = owner_->capture();
  if (graph != nullptr && graph->has_recorded(*this))
    owner_->refuse_capture("a wait for a result, such as GradNorm::get,");
}

bool CudaEvent::query() {
  refuse_if_captured();
  return owner_->poll(recorded_, [&] { return latest_->reached(); });
}

bool CudaEvent::reached() {
  if (query()) return true;
  // A loop around this call must finish, or hear why it cannot, even without a progress thread.
  owner_->advance_once();
  return false;
}

void CudaEvent::synchronize() {
  refuse_if_captured();
  owner_->wait("the work before an event", recorded_, [&] { return latest_->reached(); });
}

CudaStream::CudaStream(CudaDevice& owner, const std::string& name, cudaStream_t native)
    : DeviceStream(name), owner_(owner), native_(native), label_("stream \"" + name + "\"") {}

void CudaStream::record(DeviceEvent& event) {
  const OnGpu current = owner_.use();
  CudaEvent& own = own_event(event);
  CudaGraph* const graph = owner_.capture();
  if (graph != nullptr && graph->record(own, *this)) return;
  own.own_->record(native_);
  if (own.latest_ != own.own_) own.latest_ = own.own_;
  own.recorded_ = {native_, Clock::now()};
}

void CudaStream::wait(DeviceEvent& event) {
  const OnGpu current = owner_.use();
  CudaEvent& own = own_event(event);
  CudaGraph* const graph = owner_.capture();
  if (graph == nullptr || !graph->wait(own, *this)) own.latest_->hold_back(native_);
}

void CudaStream::synchronize() {
  refuse_capture("Stream::synchronize");
  owner_.wait(label_, {native_, Clock::time_point::max()},
              [&] { return is_done(cudaStreamQuery(native_)); });
}

bool CudaStream::is_captured() const {
  const OnGpu current = owner_.use();
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(native_, &capture);
  // The legacy stream gives this while a stream that it is ordered against is captured.
  if (status == cudaErrorStreamCaptureImplicit) {
    take_error(status);
    return true;
  }
  check_cuda(status, "cudaStreamIsCapturing");
  return capture != cudaStreamCaptureStatusNone;
}

Capture* CudaStream::capture(std::string_view call) const {
  CudaGraph* const graph = owner_.capture();
  if (graph == nullptr) {
    refuse_capture(call);
  } else if (native_ == cudaStreamLegacy || !is_captured()) {
    fail(ErrorCode::misuse,
         "{} was called on {} inside a capture of stream \"{}\", so the graph would lack it; use "
         "the captured stream, or one that has waited for an event of that stream",
         call, label_, graph->stream().name());
  }
  return graph;
}

void CudaStream::refuse_capture(std::string_view call) const {
  owner_.refuse_capture(call);
  if (!is_captured()) return;
  fail(ErrorCode::misuse,
       "{} was called while {} is captured into a CUDA graph, whose launches meshard could not "
       "check; capture with Context::capture, or capture only your own work",
       call, label_);
}

void CudaStream::cancel(const Error& cause) noexcept {
  try {
    if (owner_.poll({}, [&] { return is_done(cudaStreamQuery(native_)); })) return;
    owner_.abandon(cause);
    if (owner_.has_failed()) owner_.engine().mark_failure_thrown();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device keeps the error.
  }
}

// A GPU's work cannot be taken back, and only an abort of all communicators frees a stream that
// waits for a peer. So the work gets a moment to finish. The engine stays still meanwhile, because
// unwinding may have freed the buffers of its work.
void CudaStream::abandon() noexcept {
  try {
    refuse_capture("dropping a stream");
    Deadline grace(kLongestWaitWhileUnwinding);
    Deadline deadline(owner_.timeout());
    while (!owner_.poll({}, [&] { return is_done(cudaStreamQuery(native_)); }) &&
           !deadline.expired()) {
      if (grace.expired()) {
        owner_.abandon(Error(ErrorCode::cancelled,
                             "the work on " + label_ + " was dropped because of an exception"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device keeps the error.
  }
}

CudaEvent& CudaStream::own_event(DeviceEvent& event) const {
  auto& cuda_event = static_cast<CudaEvent&>(event);
  if (cuda_event.owner_.get() != &owner_) {
    refuse("the event and {} come from different contexts", label_);
  }
  return cuda_event;
}

OwnedCudaStream::OwnedCudaStream(std::shared_ptr<CudaDevice> owner, const std::string& name,
                                 Priority priority)
    : CudaStream(*owner, name, create_stream(*owner, priority)), kept_owner_(std::move(owner)) {}

OwnedCudaStream::~OwnedCudaStream() {
  if (std::uncaught_exceptions() > exceptions_at_birth_) {
    abandon();
  } else {
    // The device keeps the error.
    owner().engine().swallow_failure_of([this] { synchronize(); });
  }
  static_cast<void>(cudaStreamDestroy(native()));
}

}  // namespace meshard::detail
