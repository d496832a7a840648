#pragma once

#include "core/deadline.hpp"
#include "device/cuda/check.hpp"

namespace meshard::detail {

/// A CUDA event. Until its first record it is reached, and nothing waits for it.
/// Its GPU must be current for all calls.
class Marker {
 public:
  Marker() : Marker(/*timed=*/false) {}
  explicit Marker(bool timed) {
    check_cuda(cudaEventCreateWithFlags(&event_, timed ? cudaEventDefault : cudaEventDisableTiming),
               "cudaEventCreateWithFlags");
  }
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker() { static_cast<void>(cudaEventDestroy(event_)); }

  void record(cudaStream_t stream) {
    check_cuda(cudaEventRecord(event_, stream), "cudaEventRecord");
    recorded_ = true;
  }

  void hold_back(cudaStream_t stream) const {
    if (recorded_) check_cuda(cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent");
  }

  [[nodiscard]] bool reached() const { return !recorded_ || is_done(cudaEventQuery(event_)); }

  /// Both are timed and reached.
  [[nodiscard]] Clock::duration time_since(const Marker& earlier) const {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_, event_), "cudaEventElapsedTime");
    return std::chrono::duration_cast<Clock::duration>(Seconds(milliseconds / 1000.0));
  }

 private:
  cudaEvent_t event_ = nullptr;
  bool recorded_ = false;
};

}  // namespace meshard::detail
