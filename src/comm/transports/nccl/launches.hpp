#pragma once

#include <list>
#include <memory>
#include <string>

#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/comparisons.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "core/deadline.hpp"
#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

/// The calls that are enqueued on a GPU, oldest first. A call stays until the GPU has finished it
/// and its comparison has passed. Needs that GPU current, and one thread at a time.
class Launches {
 public:
  /// About the launches that CUDA queues before it blocks, so that no list grows in a step.
  static constexpr std::size_t kCapacity = 1024;

  struct Options {
    bool timed = false;
    bool may_overlap = false;  ///< Whether a launch can finish before an older one.
  };

  struct Launch {
    explicit Launch(bool timed);

    std::unique_ptr<Marker> begun;  ///< Null without timing.
    std::unique_ptr<Marker> done;
    Clock::time_point enqueued;
    cudaStream_t stream = nullptr;
    const Members* members = nullptr;
    TrackedCall call;
    Comparisons::Ticket comparison = 0;
  };

  Launches(Watchdog& watchdog, const Comparisons& comparisons, const Options& options);

  /// Adds a launch to `launching`. The caller records the markers of those, and then calls `add`.
  Launch& prepare(const Members& members, const TrackedCall& call, cudaStream_t stream);
  std::list<Launch>& launching() { return launching_; }
  void add();

  /// Throws if the launch for which NCCL is connecting waits for a rank that will not come.
  void check_refusals_of_launching(Seconds waited);

  /// Forgets those that are over.
  void retire();

  /// Whether the awaited work may follow a call that the GPU has finished, but whose comparison has
  /// not passed yet.
  [[nodiscard]] bool has_unverified_results(const AwaitedWork& awaited) const;

  /// Throws if the oldest has been so for too long. A thread that may not call MPI cannot advance
  /// the comparisons, so it only looks at what the GPU has not finished.
  void check_deadline(bool may_call_mpi);

  /// None of them will finish.
  void give_up() noexcept;

  [[nodiscard]] bool empty() const { return on_gpu_.empty() && unverified_.empty(); }
  [[nodiscard]] bool gpu_is_busy() const { return !on_gpu_.empty(); }

  /// The start of an error about the oldest.
  [[nodiscard]] std::string describe_oldest() const;

 private:
  static std::string describe(const Launch& launch);
  void check_refusals(const Launch& launch, Seconds waited, bool may_call_mpi);
  void finish(Launch& launch);

  Watchdog& watchdog_;
  const Comparisons& comparisons_;
  Options options_;
  // A launch moves through these lists in turn.
  std::list<Launch> spare_;
  std::list<Launch> launching_;
  std::list<Launch> on_gpu_;
  std::list<Launch> unverified_;
  Deadline deadline_{Seconds{}};

  /// CUDA gives only the time between two events. So this is one whose time on the host is known.
  std::unique_ptr<Marker> anchor_;
  std::optional<Clock::time_point> anchor_time_;
};

}  // namespace meshard::detail
