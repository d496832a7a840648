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
#include "comm/transports/nccl/launches.hpp"
#include "core/log.hpp"
#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

struct NcclCommunicator {
  ncclComm_t handle = nullptr;
  /// The group that is using it, or did last. Its name starts errors, and its timeout bounds waits.
  std::shared_ptr<Scope> user;
  /// Where NCCL puts the handle of a buffer that it is registering. It lies here because NCCL's
  /// thread may still write it after the call has failed, and its caller is gone.
  void* new_registration = nullptr;
};

/// All NCCL communicators of a context. They are non-blocking, and they fail together: one that is
/// stuck holds back the others' work, so all are aborted at once.
///
/// Every NCCL call is made under one lock, since an abort needs all threads outside NCCL.
/// fleet.cpp has the normal course, and fleet_watchdog.cpp the handling of failures.
class CommunicatorManager final : public RemoteWork {
 public:
  struct Options {
    std::string self_label;

    Launches::Options launches;
    /// A thread keeps the deadlines while the application waits in CUDA, not in meshard.
    bool watchdog = true;
    bool mpi_from_any_thread = false;
  };

  CommunicatorManager(CudaDevice& device, Watchdog& watchdog, const Log& log,
                      const Options& options);
  CommunicatorManager(const CommunicatorManager&) = delete;
  CommunicatorManager& operator=(const CommunicatorManager&) = delete;
  ~CommunicatorManager();

  /// Collective over the ranks that hold the id. `most_channels` of 0 leaves their number to NCCL.
  NcclCommunicator& connect(const ncclUniqueId& id, int size, int rank, Scope& user,
                            int most_channels);

  /// Collective over the ranks of each. All ranks pass those that they share in one order, and the
  /// GPU is idle.
  void destroy(const std::vector<NcclCommunicator*>& communicators);

  void set_user(NcclCommunicator& communicator, Scope& user);

  /// Runs `calls`, which returns an ncclResult_t, and waits until NCCL has enqueued the work.
  template <class Calls>
  void issue(NcclCommunicator& communicator, std::string_view what, const Calls& calls) {
    try {
      std::unique_lock lock(mutex_);
      const OnGpu current = device_.use();
      check_accepted(communicator, what, calls());
      // ncclSuccess from the call proves nothing: ncclCommWindowRegister returns it while the
      // registration is still in progress.
      if (is_ready(communicator, what)) return;
      lock.unlock();
      await(communicator, what);
    } catch (...) {
      fail_with(current_error());
    }
  }

  /// Cancels all, and throws the first cause.
  [[noreturn]] void fail_with(const Error& error);

  /// Call `begin` for each call, then put their work on the stream, then call `track` once. `begin`
  /// starts
  /// to compare a call with the other ranks' calls, and `track` gives the calls a deadline.
  void begin(const ComparedGroup& group, const TrackedCall& call, std::uint64_t slices,
             cudaStream_t stream);
  void track(cudaStream_t stream);

  Status poll(const AwaitedWork& awaited) noexcept override;
  void cancel(const Error& cause) noexcept override;
  Error explain(const Error& cause) noexcept override;

  /// Ends the communicators: `together` with all ranks if it can, and else by aborting them.
  void close(bool together) noexcept;
  [[nodiscard]] bool is_aborting() const { return *aborting_ > 0; }

 private:
  static ncclResult_t state_of(const NcclCommunicator& communicator);
  void check_accepted(const NcclCommunicator& communicator, std::string_view what,
                      ncclResult_t status) const;
  [[nodiscard]] bool is_ready(const NcclCommunicator& communicator, std::string_view what) const;
  void await(NcclCommunicator& communicator, std::string_view what);
  [[nodiscard]] std::string label_of(const NcclCommunicator& communicator) const;

  Status poll_locked(const AwaitedWork& awaited, bool may_call_mpi) noexcept;
  void check_errors() const;
  Error mismatch_behind(const Error& error) noexcept;
  void abort_all() noexcept;
  void await_aborts() const noexcept;
  void run_watchdog();
  void stop_watchdog() noexcept;
  void start_monitor();
  [[noreturn]] void end_process(const std::string& complaint) noexcept;

  CudaDevice& device_;
  Watchdog& watchdog_;
  const Log& log_;
  Options options_;

  std::mutex mutex_;
  std::list<NcclCommunicator> communicators_;
  Comparisons comparisons_{Launches::kCapacity};
  Launches launches_;

  std::condition_variable wake_watchdog_;
  bool watchdog_must_stop_ = false;

  // The monitor reads these without the lock.
  /// Shared with the threads that abort, which may never end. Sequentially consistent, so that
  /// the memory that is freed once it is 0 is freed after them.
  std::shared_ptr<std::atomic<int>> aborting_ = std::make_shared<std::atomic<int>>(0);
  std::atomic<bool> abort_has_deadline_ = false;
  std::atomic<bool> watchdog_found_failure_ = false;
  std::atomic<std::uint64_t> watchdog_rounds_ = 0;  ///< 0 while there is no watchdog.
  std::atomic<bool> closed_ = false;

  /// The monitor holds this while it ends the process, so that the context cannot end MPI under it.
  std::mutex exit_mutex_;
  bool monitor_may_call_mpi_;

  std::thread watchdog_thread_;
  std::optional<HangMonitor> monitor_;
};

}  // namespace meshard::detail
