#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "comm/nccl/api.hpp"
#include "comm/nccl/launches.hpp"
#include "core/log.hpp"
#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

struct Communicator {
  ncclComm_t handle = nullptr;
  std::string label;  ///< Starts its errors.
};

/// All NCCL communicators of a context. They are non-blocking, and they fail together: one that is
/// stuck holds back the others' work, so all are aborted at once.
///
/// Every NCCL call is made under one lock, since an abort needs all threads outside NCCL.
class Fleet final : public RemoteWork {
 public:
  /// A watchdog thread keeps the deadlines while the application waits in CUDA, not in meshard.
  Fleet(CudaDevice& device, Watch& watch, const Log& log, const Launches::Options& options,
        bool watchdog);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet();

  /// Collective over the ranks that hold the id.
  Communicator& connect(const ncclUniqueId& id, int size, int rank, std::string label);

  /// Runs `calls`, which returns an ncclResult_t, and waits until NCCL has enqueued the work.
  template <class Calls>
  void issue(Communicator& communicator, std::string_view what, const Calls& calls) {
    try {
      std::unique_lock lock(mutex_);
      const OnGpu current = device_.use();
      const ncclResult_t status = calls();
      if (settled(communicator, what, status)) return;
      lock.unlock();
      await(communicator, what);
    } catch (...) {
      fail_with(current_error());
    }
  }

  /// Cancels all, and throws the first cause.
  [[noreturn]] void fail_with(const Error& cause);

  /// Before and after a call's work is put on the stream. It then has a deadline.
  void begin(const Call& call, cudaStream_t stream);
  void track(const Members& members, const Call& call, cudaStream_t stream);

  bool poll() noexcept override;
  void cancel(const Error& cause) noexcept override;
  Error explain(const Error& cause) noexcept override;

  /// Ends the communicators: `together` with all ranks if it can, and else by aborting them.
  void close(bool together) noexcept;

 private:
  static bool settled(const Communicator& communicator, std::string_view what, ncclResult_t status);
  void await(Communicator& communicator, std::string_view what);
  void check_errors() const;
  void abort_all() noexcept;
  void await_aborts() const noexcept;
  void keep_watch();

  CudaDevice& device_;
  Watch& watch_;
  const Log& log_;
  std::mutex mutex_;
  std::deque<Communicator> communicators_;
  Launches launches_;
  /// Shared with the threads that abort, which may never end. Sequentially consistent, so that
  /// the memory that is freed once it is 0 is freed after them.
  std::shared_ptr<std::atomic<int>> aborting_ = std::make_shared<std::atomic<int>>(0);
  std::condition_variable closing_;
  bool closed_ = false;
  std::thread watchdog_;
};

}  // namespace meshard::detail
