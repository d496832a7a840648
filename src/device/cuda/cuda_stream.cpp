#include "device/cuda/cuda_stream.hpp"

#include <thread>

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

bool CudaEvent::query() {
  return owner_->poll(recorded_, [&] { return marker_.reached(); });
}

bool CudaEvent::reached() {
  if (query()) return true;
  // A loop around this call must finish, or hear why it cannot, even without a progress thread.
  owner_->advance_once();
  return false;
}

void CudaEvent::synchronize() {
  owner_->wait("the work before an event", recorded_, [&] { return marker_.reached(); });
}

CudaStream::CudaStream(CudaDevice& owner, const std::string& name, cudaStream_t native)
    : DeviceStream(name), owner_(owner), native_(native), label_("stream \"" + name + "\"") {}

void CudaStream::record(DeviceEvent& event) {
  const OnGpu current = owner_.use();
  CudaEvent& own = own_event(event);
  own.marker_.record(native_);
  own.recorded_ = {native_, Clock::now()};
}

void CudaStream::wait(DeviceEvent& event) {
  const OnGpu current = owner_.use();
  own_event(event).marker_.hold_back(native_);
}

void CudaStream::synchronize() {
  refuse_capture("Stream::synchronize");
  owner_.wait(label_, {native_, Clock::time_point::max()},
              [&] { return is_done(cudaStreamQuery(native_)); });
}

void CudaStream::refuse_capture(std::string_view call) const {
  const OnGpu current = owner_.use();
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(native_, &capture);
  // The legacy stream gives this while a stream that it is ordered against is captured.
  if (status == cudaErrorStreamCaptureImplicit) {
    take_error(status);
  } else {
    check_cuda(status, "cudaStreamIsCapturing");
    if (capture == cudaStreamCaptureStatusNone) return;
  }
  fail(ErrorCode::misuse,
       "{} was called while {} is captured into a CUDA graph, which meshard does not support; "
       "capture only your own work, between its calls",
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
