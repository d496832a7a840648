#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/diagnostics/comparisons.hpp"
#include "comm/diagnostics/hang_monitor.hpp"
#include "comm/transports/nccl/api.hpp"
#include "comm/transports/nccl/connections.hpp"
#include "comm/transports/nccl/helper_thread.hpp"
#include "comm/transports/nccl/launches.hpp"
#include "core/log.hpp"
#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

inline constexpr std::string_view kStartingNccl = "starting NCCL";

/// One NCCL communicator, which the groups of one set of ranks share. `handle` is null once the
/// communicator has been aborted.
struct NcclCommunicator {
  ncclComm_t handle = nullptr;
  /// The group that used the communicator last. Errors name that group, and waits have its timeout.
  std::shared_ptr<Scope> user;
  Connections connections;  ///< Guarded by the device's launch lock.
  /// Whether a thread is inside a blocking call on it. The thread of an abort shares this.
  std::shared_ptr<std::atomic<bool>> is_in_a_call = std::make_shared<std::atomic<bool>>(false);
  bool was_captured = false;  ///< Whether a CUDA graph has ever held one of its calls.
  /// Where NCCL writes the handle of a buffer that it is registering. This is not a local variable,
  /// because NCCL's thread may still write it after the registering call has thrown.
  void* new_registration = nullptr;
};

/// Owns all NCCL communicators of a context. They fail together: one that is stuck holds back the
/// work of the others, so all are aborted at once. No thread may be inside NCCL at an abort.
///
/// NCCL starts a thread for each call on a non-blocking communicator, so blocking ones are used
/// where their deadlines can be kept. That takes a watchdog, and ncclCommRevoke, with which the
/// watchdog gets a thread out of NCCL. Calls on non-blocking ones are made under the abort's lock.
///
/// Any thread may call `poll`, `cancel`, `explain` and `close`. Launching work needs the device's
/// launch lock. communicator_manager.cpp has the normal path, and communicator_watchdog.cpp the
/// handling of failures.
class CommunicatorManager final : public RemoteWork {
 public:
  struct Options {
    std::string self_label;
    Launches::Options launches;
    /// Whether a thread checks the deadlines, even while the application waits inside CUDA.
    bool watchdog = true;
    bool mpi_from_any_thread = false;
  };

  CommunicatorManager(CudaDevice& device, Watchdog& watchdog, const Log& log,
                      const Options& options);
  CommunicatorManager(const CommunicatorManager&) = delete;
  CommunicatorManager& operator=(const CommunicatorManager&) = delete;
  ~CommunicatorManager();

  /// Makes a communicator. Collective over the ranks that hold `id`. If `most_channels` is 0, NCCL
  /// chooses the number of channels.
  NcclCommunicator& connect(const ncclUniqueId& id, int size, int rank, Scope& user,
                            int most_channels);

  /// Collective over the ranks of each communicator. Ranks must list the communicators that they
  /// share in the same order, and the GPU must be idle.
  void destroy(const std::vector<NcclCommunicator*>& communicators);

  void set_user(NcclCommunicator& communicator, Scope& user);

  /// Runs `calls`, which takes an ncclComm_t and returns an ncclResult_t, and waits until NCCL has
  /// enqueued the work. `may_connect` says whether NCCL may wait for other ranks meanwhile.
  template <class AnyCalls>
  void issue(NcclCommunicator& communicator, std::string_view what, const AnyCalls& calls,
             bool may_connect = true) {
    try {
      run(communicator, what, std::cref(calls), may_connect);
    } catch (...) {
      fail_with(current_error());
    }
  }

  /// Aborts all communicators, and throws the device's first error, which may be older than
  /// `error`.
  [[noreturn]] void fail_with(const Error& error);

  /// To launch calls: call `begin` for each, then put their work on the stream, then call `track`
  /// once. `begin` starts to compare a call with the other ranks' calls, and returns its ticket.
  /// `track` gives the calls a deadline, and returns their end.
  Comparisons::Ticket begin(const ComparedGroup& group, const TrackedCall& call,
                            std::uint64_t slices, cudaStream_t stream);
  std::shared_ptr<const Marker> track();

  /// From now on, an abort ends these barriers too, and one that times out fails the device. The
  /// status must live until `close`.
  void watch_barriers(kernels::cuda::BarrierStatus& status) {
    const std::lock_guard lock(mutex_);
    launches_.watch_barriers(&status);
  }

  [[nodiscard]] bool has_watchdog() const { return options_.watchdog; }

  Status poll(const AwaitedWork& awaited) noexcept override;
  void cancel(const Error& cause) noexcept override;
  Error explain(const Error& cause) noexcept override;

  /// With `together`, destroys the communicators, which is collective. Without it, or if that
  /// fails, aborts them.
  void close(bool together) noexcept;
  [[nodiscard]] bool is_aborting() const { return *aborting_ > 0; }

 private:
  using Calls = std::function<ncclResult_t(ncclComm_t)>;

  void run(NcclCommunicator& communicator, std::string_view what, const Calls& calls,
           bool may_connect);
  ncclResult_t run_on_helper(NcclCommunicator& communicator, std::string_view what,
                             const std::function<ncclResult_t()>& call);
  void start_blocking(NcclCommunicator& made,
                      const std::function<ncclResult_t(ncclComm_t*)>& start);
  static ncclResult_t state_of(const NcclCommunicator& communicator);
  void check_accepted(const NcclCommunicator& communicator, std::string_view what,
                      ncclResult_t status) const;
  [[nodiscard]] bool is_ready(const NcclCommunicator& communicator, std::string_view what) const;
  template <class Done>
  void await(NcclCommunicator& communicator, std::string_view what, const Done& done);
  [[nodiscard]] std::string label_of(const NcclCommunicator& communicator) const;

  Status poll_locked(const AwaitedWork& awaited, bool may_call_mpi) noexcept;
  void check_errors() const;
  Error mismatch_behind(const Error& error) noexcept;
  void abort_all() noexcept;
  template <class Step>
  void start_aborting(const Step& step) noexcept;
  void await_aborts() const noexcept;
  void run_watchdog();
  void stop_watchdog() noexcept;
  void start_monitor();
  [[noreturn]] void end_process(const std::string& complaint) noexcept;

  CudaDevice& device_;
  Watchdog& watchdog_;
  const Log& log_;
  Options options_;

  std::mutex calling_mutex_;              ///< Held during a call on a blocking communicator.
  std::unique_ptr<HelperThread> helper_;  ///< Null if the communicators are non-blocking.

  std::mutex mutex_;
  std::list<NcclCommunicator> communicators_;
  Comparisons comparisons_{Launches::kCapacity};
  Launches launches_;

  std::condition_variable wake_watchdog_;
  bool watchdog_must_stop_ = false;

  // The monitor reads the atomics below without the lock.

  /// The number of aborts in progress. It is shared with the threads that run them, which may never
  /// end. Accesses are sequentially consistent, so a thread that reads 0 may free NCCL's buffers.
  std::shared_ptr<std::atomic<int>> aborting_ = std::make_shared<std::atomic<int>>(0);
  std::atomic<bool> abort_has_deadline_ = false;
  std::atomic<bool> watchdog_found_failure_ = false;
  std::atomic<std::uint64_t> watchdog_rounds_ = 0;  ///< 0 while there is no watchdog.
  std::atomic<bool> closed_ = false;
  std::atomic<Seconds> launching_timeout_{};  ///< Of the group that launched last.

  /// The monitor holds this while it ends the process, so that the context cannot finalize MPI
  /// meanwhile.
  std::mutex exit_mutex_;
  bool monitor_may_call_mpi_;

  std::thread watchdog_thread_;
  std::optional<HangMonitor> monitor_;
};

}  // namespace meshard::detail
