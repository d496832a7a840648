#pragma once

#include <list>
#include <memory>
#include <string>

#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/comparisons.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "core/deadline.hpp"
#include "device/cuda/cuda_device.hpp"
#include "kernels/cuda/kernels.hpp"

namespace meshard::detail {

/// The calls that are enqueued on a GPU, oldest first. A call stays until the GPU has finished it
/// and its comparison has passed. One thread at a time may use this class, and that GPU must be the
/// thread's current device.
class Launches {
 public:
  /// Roughly the number of launches that CUDA queues before it blocks. Allocating this many at the
  /// start keeps a training step from allocating.
  static constexpr std::size_t kCapacity = 1024;

  struct Options {
    /// Without a choice, a group's calls are timed once the application has read its counters.
    std::optional<bool> timed;
    bool may_overlap = false;  ///< Whether a launch can finish before an older one.
  };

  struct Launch {
    explicit Launch(bool timed);

    /// Timed events slow a GPU's stream down, so only timed launches record them.
    void make_timers();
    void record_start() const;
    void record_end() const;

    std::unique_ptr<Marker> begun;
    std::unique_ptr<Marker> ended;
    std::shared_ptr<Marker> done = std::make_shared<Marker>();
    bool is_timed = false;
    Clock::time_point enqueued;
    cudaStream_t stream = nullptr;
    const Members* members = nullptr;
    TrackedCall call;
    Comparisons::Ticket comparison = 0;
  };

  Launches(Watchdog& watchdog, const Comparisons& comparisons, const Options& options);

  /// Adds a launch to `launching`. The caller records the markers of all launches in that list, and
  /// then calls `add`.
  Launch& prepare(const Members& members, const TrackedCall& call, cudaStream_t stream);
  std::list<Launch>& launching() { return launching_; }
  void add();

  /// Throws if NCCL is still enqueueing a launch, and a rank that it needs has announced a refusal.
  void check_refusals_of_launching(Seconds waited);

  /// Removes the launches that have finished and whose comparisons have passed. Throws if a
  /// barrier has timed out, which also makes its launch look finished.
  void retire();

  /// Whether the awaited work may follow a call that the GPU has finished, but whose comparison has
  /// not passed yet.
  [[nodiscard]] bool has_unverified_results(const AwaitedWork& awaited) const;

  /// Throws if the oldest launch has been the oldest for longer than its group's timeout. A thread
  /// that may not call MPI cannot advance the comparisons, so it checks only the launches that the
  /// GPU has not finished.
  void check_deadline(bool may_call_mpi);

  /// Null for none.
  void watch_barriers(kernels::cuda::BarrierStatus* status) { barriers_ = status; }
  void abort_barriers() const noexcept;

  /// Marks all pending launches as failed, and drops them.
  void give_up() noexcept;

  [[nodiscard]] bool empty() const { return on_gpu_.empty() && unverified_.empty(); }
  [[nodiscard]] bool gpu_is_busy() const { return !on_gpu_.empty(); }

  /// The start of an error message about the oldest launch.
  [[nodiscard]] std::string describe_oldest() const;

 private:
  static std::string describe(const Launch& launch);
  void check_refusals(const Launch& launch, Seconds waited, bool may_call_mpi);
  void check_barriers(const Launch& launch) const;
  void finish(Launch& launch);

  Watchdog& watchdog_;
  const Comparisons& comparisons_;
  Options options_;
  kernels::cuda::BarrierStatus* barriers_ = nullptr;
  // A launch moves through these lists in turn.
  std::list<Launch> spare_;
  std::list<Launch> launching_;
  std::list<Launch> on_gpu_;
  std::list<Launch> unverified_;
  Deadline deadline_{Seconds{}};

  /// An event whose time on the host's clock is known. CUDA gives only the time between two events,
  /// so the trace measures other events from this one.
  std::unique_ptr<Marker> anchor_;
  std::optional<Clock::time_point> anchor_time_;
};

}  // namespace meshard::detail
