#include "device/cuda/cuda_device.hpp"

#include <algorithm>
#include <thread>
#include <vector>

#include "device/cuda/cuda_graph.hpp"

namespace meshard::detail {
namespace {

// How long the end of a context waits for collectives that were aborted, or are another context's.
constexpr Seconds kLongestWaitAtClose{2.0};

/// The devices of all contexts, oldest first.
struct OpenDevices {
  std::mutex mutex;
  std::vector<std::weak_ptr<CudaDevice>> list;
};

OpenDevices& open_devices() {
  static OpenDevices devices;
  return devices;
}

[[noreturn]] void refuse_inside_capture(std::string_view call) {
  fail(ErrorCode::misuse,
       "{} came inside Context::capture, but cannot be part of a CUDA graph; move it before the "
       "capture, or between the graph's launches",
       call);
}

cudaPointerAttributes locate(const void* pointer) {
  cudaPointerAttributes place{};
  check_cuda(cudaPointerGetAttributes(&place, pointer), "cudaPointerGetAttributes");
  return place;
}

}  // namespace

std::shared_ptr<CudaDevice> CudaDevice::open(int gpu, std::shared_ptr<Engine> engine,
                                             Seconds timeout) {
  const OnGpu current(gpu);
  auto device = std::make_shared<CudaDevice>(gpu, std::move(engine), timeout);
  OpenDevices& devices = open_devices();
  const std::lock_guard lock(devices.mutex);
  std::erase_if(devices.list, [&](const std::weak_ptr<CudaDevice>& entry) {
    const std::shared_ptr<CudaDevice> other = entry.lock();
    if (!other || other->closed_) return true;
    if (other->gpu_ == gpu) device->order_ = other->order_;
    return false;
  });
  if (!device->order_) device->order_ = std::make_shared<LaunchOrder>();
  devices.list.push_back(device);
  return device;
}

std::shared_ptr<AnyDevice> gpu_of(ConstView view, std::string_view role) {
  OpenDevices& devices = open_devices();
  const std::lock_guard lock(devices.mutex);
  std::shared_ptr<CudaDevice> found;
  for (const std::weak_ptr<CudaDevice>& entry : devices.list) {
    const std::shared_ptr<CudaDevice> device = entry.lock();
    if (!device || device->closed_) continue;
    // A context that has failed answers for its own memory, but not for another's.
    if (device->has_failed() && device->memory_.holds(view.data())) return device;
    if (!found || (device->gpu_ == locate(view.data()).device &&
                   (!device->has_failed() || found->gpu_ != device->gpu_))) {
      found = device;
    }
  }
  if (!found) refuse("the {} lies on a GPU, but there is no context with Device::cuda", role);
  return found;
}

CudaDevice::CudaDevice(int gpu, std::shared_ptr<Engine> engine, Seconds timeout)
    : gpu_(gpu),
      engine_(std::move(engine)),
      timeout_(timeout),
      caller_(std::make_unique<CudaStream>(*this, "default", cudaStreamLegacy)) {}

CudaDevice::~CudaDevice() = default;

void CudaDevice::close() noexcept {
  if (closed_.exchange(true)) return;
  remote_ = nullptr;
  // Their events keep this device alive.
  deferred_checks_.clear();
  const std::lock_guard lock(order_->mutex);
  try {
    const OnGpu current(gpu_);
    Deadline deadline(kLongestWaitAtClose);
    while (!order_->last->reached() && !deadline.expired()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    memory_.close(/*free=*/order_->last->reached() && is_done(cudaDeviceSynchronize()));
  } catch (...) {
    memory_.close(/*free=*/false);
  }
}

std::shared_ptr<Allocation> CudaDevice::allocate(const MemorySource& source, std::size_t count,
                                                 DType dtype) {
  const OnGpu current = use();
  const std::lock_guard lock(order_->mutex);
  wait_until_idle();
  return memory_.allocate(source, count, dtype);
}

std::shared_ptr<void> CudaDevice::keep_until_idle(std::shared_ptr<void> object) {
  const std::lock_guard lock(order_->mutex);
  return memory_.keep_until_idle(std::move(object));
}

void CudaDevice::free_unused() {
  const OnGpu current = use();
  const std::lock_guard lock(order_->mutex);
  wait_until_idle();
  memory_.free_unused();
}

// CUDA's own wait has no deadline, so it comes only when nothing waits for another rank.
void CudaDevice::wait_until_idle() {
  // CUDA's wait would spoil a capture on any thread.
  if (capturing_thread_.load() != std::thread::id()) refuse_inside_capture("an allocation");
  wait_for_last_launch();
  check_cuda(cudaDeviceSynchronize(), "work on the GPU");
}

std::shared_ptr<Allocation> CudaDevice::allocate(std::size_t count, DType dtype) {
  return allocate(kGpuMemory, count, dtype);
}

std::shared_ptr<Allocation> CudaDevice::allocate_pinned(std::size_t count, DType dtype) {
  return allocate(kPinnedMemory, count, dtype);
}

std::shared_ptr<DeviceStream> CudaDevice::make_stream(const std::string& name, Priority priority) {
  return std::make_shared<OwnedCudaStream>(shared_from_this(), name, priority);
}

std::shared_ptr<DeviceStream> CudaDevice::wrap(cudaStream_t stream, const std::string& name) {
  if (stream == cudaStreamPerThread) {
    refuse(
        "stream \"{}\" is cudaStreamPerThread, which NCCL's threads would take for their own; "
        "make one with cudaStreamCreate",
        name);
  }
  const auto wrapped =
      std::make_shared<CudaStream>(*this, name, stream == nullptr ? cudaStreamLegacy : stream);
  return {wrapped.get(), [wrapped, device = shared_from_this()](DeviceStream* /*same*/) {}};
}

std::shared_ptr<DeviceEvent> CudaDevice::make_event() {
  const OnGpu current = use();
  return std::make_shared<CudaEvent>(shared_from_this());
}

void CudaDevice::begin_capture(CudaGraph& graph) {
  if (graph.stream().native() == cudaStreamLegacy)
    refuse("CUDA cannot capture its legacy default stream; make one with Context::make_stream");
  // So that no other thread is inside cudaDeviceSynchronize.
  const std::lock_guard lock(order_->mutex);
  if (capturing_thread_.load() != std::thread::id())
    fail(ErrorCode::misuse,
         "another thread is inside Context::capture; capture one graph at a time");
  capture_ = &graph;
  capturing_thread_ = std::this_thread::get_id();
}

void CudaDevice::refuse_capture(std::string_view call) const {
  if (capture() != nullptr) refuse_inside_capture(call);
}

DeviceStream& CudaDevice::caller_stream() { return *caller_; }

bool CudaDevice::owns(const DeviceStream& stream) const {
  return stream.device() == Device::cuda && &static_cast<const CudaStream&>(stream).owner() == this;
}

void CudaDevice::check_place(ConstView view, std::string_view role) const {
  if (view.count() == 0) return;
  const cudaPointerAttributes place = [&] {
    const OnGpu current(gpu_);
    return locate(view.data());
  }();
  const bool on_a_gpu = place.type == cudaMemoryTypeDevice;
  if (view.device() == Device::host) {
    if (on_a_gpu) refuse("the {} lies on a GPU, but its view says host; use cuda::view", role);
  } else if (place.type == cudaMemoryTypeUnregistered) {
    refuse("the {} is not GPU memory, though its view says cuda", role);
  } else if (on_a_gpu && place.device != gpu_) {
    refuse("the {} lies on GPU {}, but the context has GPU {}", role, place.device, gpu_);
  }
}

OnGpu CudaDevice::use() const {
  check_usable();
  return OnGpu(gpu_);
}

void CudaDevice::check_usable() const {
  if (closed_) fail(ErrorCode::misuse, "the context has ended, or MPI was finalized");
  if (const Error* cause = failure()) {
    engine_->mark_failure_thrown();
    throw Error(*cause);
  }
}

const Error* CudaDevice::failure(bool may_call_mpi) const {
  if (!has_failed() || !failure_) return nullptr;
  std::call_once(explaining_, [&] {
    // Nothing communicates while an exception unwinds.
    const bool may_ask = may_call_mpi && remote_ != nullptr && std::uncaught_exceptions() == 0;
    explained_failure_ = may_ask ? remote_->explain(*failure_) : *failure_;
    failure_was_read_ = true;
  });
  return explained_failure_ ? &*explained_failure_ : nullptr;
}

void CudaDevice::set_failure(const Error& cause) noexcept {
  std::call_once(failing_, [&] {
    failure_ = cause;
    failed_.store(true, std::memory_order_release);
  });
}

void CudaDevice::give_up(const Error& cause) noexcept {
  set_failure(cause);
  if (remote_ != nullptr) remote_->cancel(cause);
}

void CudaDevice::abandon(const Error& cause) noexcept {
  if (remote_ != nullptr && remote_->poll({}).is_pending) remote_->cancel(cause);
}

void CudaDevice::drain() {
  wait("a collective", {}, [&] { return remote_ == nullptr || !remote_->poll({}).is_pending; });
}

void CudaDevice::await_collectives() {
  const std::lock_guard lock(order_->mutex);
  wait_for_last_launch();
}

void CudaDevice::wait_for_last_launch() {
  drain();
  wait("a collective of another context", {}, [&] { return order_->last->reached(); });
}

void CudaDevice::report_timeout(std::string_view what) const {
  fail(ErrorCode::timeout,
       "{} did not finish on GPU {} within {} s, though no collective of this context is "
       "pending; MESHARD_TIMEOUT sets the limit",
       what, gpu_, timeout_.count());
}

}  // namespace meshard::detail
