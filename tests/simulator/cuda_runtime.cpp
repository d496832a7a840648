// The calls of the CUDA runtime that meshard and its tests make.

#include <algorithm>
#include <cstring>

#include "simulator/graphs.hpp"
#include "simulator/memory.hpp"
#include "simulator/streams.hpp"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
struct CUevent_st {
  int gpu;
  bool timed;
  meshard::sim::WorkPtr record;
  std::shared_ptr<meshard::sim::CapturedRecord> captured{};  ///< If the latest record was.
};

struct CUgraph_st {
  std::shared_ptr<meshard::sim::Graph> graph;
};

struct CUgraphExec_st : meshard::sim::GraphInstance {
  using GraphInstance::GraphInstance;
};
// NOLINTEND(readability-identifier-naming)

namespace meshard::sim {
namespace {

constexpr int kHighestPriority = -5;

thread_local cudaError_t last_error = cudaSuccess;

/// `body` returns a status, or nothing for success.
template <class Body>
cudaError_t cuda_call(std::string_view name, const Body& body) {
  const Locked locked;
  auto status = static_cast<cudaError_t>(injected(name));
  if (status == cudaErrorIllegalAddress) state().spoilt = true;
  if (state().spoilt) status = cudaErrorIllegalAddress;
  if (state().machine.driver / 1000 < CUDART_VERSION / 1000) status = cudaErrorInsufficientDriver;
  if (status == cudaSuccess) {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      status = body();
    }
  }
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

cudaError_t answer(bool done) { return done ? cudaSuccess : cudaErrorNotReady; }

cudaError_t allocate_as(void** result, std::size_t bytes, Kind kind) {
  *result = allocate(bytes, kind);
  return *result != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

void enqueue_copy(void* to, const void* from, std::size_t bytes, Stream& stream) {
  std::vector<Footprint> footprints;
  if (region_of(from) != nullptr) footprints.push_back({from, bytes, false});
  if (region_of(to) != nullptr) footprints.push_back({to, bytes, true});
  // With pageable memory it may block, and is counted so. Or it may not, and here it does not.
  if (footprints.size() < 2) ++state().counts.host_waits;
  require(std::abs(static_cast<std::byte*>(to) - static_cast<const std::byte*>(from)) >=
              static_cast<std::ptrdiff_t>(bytes),
          "the two sides of a copy overlap");
  // The host may neither change what a pending copy reads, nor read what it writes.
  const std::string source = is_pinned_and_idle(from, bytes)
                                 ? std::string(static_cast<const char*>(from), bytes)
                                 : std::string();
  if (is_pinned_and_idle(to, bytes)) std::memset(to, static_cast<int>(kPoison), bytes);
  enqueue(stream, "a copy", footprints, [=] {
    require(source.empty() || std::memcmp(source.data(), from, bytes) == 0,
            "the host changed pinned memory under a copy");
    std::memcpy(bytes_at(to), bytes_at(from), bytes);
    return true;
  });
}

void enqueue_wait(Stream& stream, const CUevent_st& event) {
  if (event.captured) {
    capture_wait(stream, event.captured);
    return;
  }
  if (!require(event.record != nullptr, "a stream waits for an event that was never recorded") ||
      !require(!stream.capture, "a captured stream waits for an event from outside the capture")) {
    return;
  }
  if (state().drops && state().drops(stream.number, event.record->stream)) return;
  enqueue(stream, "a wait", {}, nullptr, event.record);
}

}  // namespace
}  // namespace meshard::sim

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
using namespace meshard::sim;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t /*status*/) { return "cudaErrorSimulated"; }
const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorIllegalAddress ? "an illegal memory access" : "a simulated error";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = state().machine.driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return cuda_call(__func__, [&] {
    if (visible_gpus().empty()) return cudaErrorNoDevice;
    *count = static_cast<int>(visible_gpus().size());
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return cuda_call("cudaGetDeviceProperties", [&] {
    *properties = {};
    std::string_view("simulated GPU").copy(properties->name, sizeof(properties->name));
    properties->major = state().machine.compute_capability;
    properties->uuid.bytes[0] = static_cast<char>(visible_gpus().at(gpu));
  });
}

cudaError_t cudaGetDevice(int* gpu) {
  return cuda_call(__func__, [&] { *gpu = current_gpu(); });
}

cudaError_t cudaSetDevice(int gpu) {
  return cuda_call(__func__, [&] {
    if (gpu < 0 || gpu >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
    current_gpu() = gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return cuda_call(__func__, [] {
    require(!a_stream_captures(), "cudaDeviceSynchronize spoils a capture");
    refuse_beside_nccl("cudaDeviceSynchronize");
    finish_all();
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return cuda_call(__func__, [&] { return allocate_as(memory, bytes, Kind::gpu); });
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return cuda_call(__func__, [&] { return allocate_as(memory, bytes, Kind::pinned); });
}

cudaError_t cudaFree(void* memory) {
  return cuda_call(__func__, [&] { release(memory, Kind::gpu); });
}

cudaError_t cudaFreeHost(void* memory) {
  return cuda_call(__func__, [&] { release(memory, Kind::pinned); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* place, const void* address) {
  return cuda_call(__func__, [&] {
    *place = {};
    if (const Region* region = region_of(address)) {
      place->type = region->kind == Kind::pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      place->device = region->gpu;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    require(kind == cudaMemcpyDefault, "only cudaMemcpyDefault is simulated");
    submit(stream_of(stream), [=](Stream& target) { enqueue_copy(to, from, bytes, target); });
  });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    submit(stream_of(stream), [=](Stream& target) {
      enqueue(target, "a memset", {{memory, bytes, true}},
              [=, computes = state().machine.computes] {
                if (computes) std::memset(bytes_at(memory), value, bytes);
                return true;
              });
    });
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return cuda_call(__func__, [&] {
    *lowest = 0;
    *highest = kHighestPriority;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return cuda_call(__func__, [&] {
    *stream =
        make_stream(flags != cudaStreamNonBlocking, std::clamp(priority, kHighestPriority, 0));
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return cuda_call(__func__, [&] { *priority = stream_of(stream).priority; });
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return cuda_call(__func__,
                   [&] { *flags = stream_of(stream).blocking ? 0 : cudaStreamNonBlocking; });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return cuda_call(__func__, [&] { stream_of(stream).alive = false; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    require(!stream_of(stream).capture, "a stream was queried while it is captured");
    return answer(query(stream_of(stream).last));
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    const WorkPtr last = stream_of(stream).last;
    while (!query(last)) nap();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return cuda_call(__func__, [&] { enqueue_wait(stream_of(stream), *event); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return cuda_call(__func__, [&] { return begin_capture(stream_of(stream)); });
}

// This and the next two also work after a failure.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Locked locked;
  std::shared_ptr<Graph> captured;
  const cudaError_t status = end_capture(stream_of(stream), captured);
  *graph = captured ? new CUgraph_st{captured} : nullptr;
  return status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Locked locked;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  const Locked locked;
  delete instance;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return cuda_call(__func__, [&] { *instance = new CUgraphExec_st(*graph->graph); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    require(!stream_of(stream).capture, "a launch of a graph into a capture is not simulated");
    wait_for_room(stream_of(stream));
    instance->launch(stream_of(stream));
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode());
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cuda_call("cudaStreamIsCapturing", [&] {
    if (stream_of(stream).number == 0 && a_blocking_stream_captures()) {
      return cudaErrorStreamCaptureImplicit;
    }
    *status =
        stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return cuda_call(__func__, [&] {
    ++state().counts.allocations;
    *event = new CUevent_st{current_gpu(), (flags & cudaEventDisableTiming) == 0, nullptr};
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Locked locked;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    require(event->gpu == stream_of(stream).gpu, "an event was recorded on another GPU's stream");
    event->captured = stream_of(stream).capture ? capture_record(stream_of(stream)) : nullptr;
    if (event->captured) return;
    if (event->timed) ++state().counts.timed_records;
    wait_for_room(stream_of(stream));
    event->record = enqueue(stream_of(stream), "a record", {}, nullptr);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return cuda_call(__func__, [&] {
    require(!event->captured, "an event that was recorded in a capture was queried");
    return answer(query(event->record));
  });
}

// These are the times at which the simulator got round to the work.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return cuda_call("cudaEventElapsedTime", [&] {
    if (!start->record || !end->record || !start->timed || !end->timed) {
      return cudaErrorInvalidResourceHandle;
    }
    const std::chrono::duration<float, std::milli> between =
        end->record->done_at - start->record->done_at;
    *milliseconds = between.count();
    return answer(start->record->done && end->record->done);
  });
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
