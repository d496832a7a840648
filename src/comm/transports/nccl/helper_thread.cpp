#include "comm/transports/nccl/helper_thread.hpp"

#include <condition_variable>
#include <mutex>

#include "core/quiet_thread.hpp"

namespace meshard::detail {

struct HelperThread::Shared {
  void serve() {
    std::unique_lock lock(mutex);
    for (;;) {
      wake.wait(lock, [this] { return call || must_stop; });
      if (!call) return;
      std::function<ncclResult_t()> next = std::exchange(call, nullptr);
      lock.unlock();
      const ncclResult_t status = next();
      next = nullptr;
      lock.lock();
      result = status;
    }
  }

  std::mutex mutex;
  std::condition_variable wake;
  std::function<ncclResult_t()> call;
  std::optional<ncclResult_t> result = ncclSuccess;
  bool must_stop = false;
};

HelperThread::HelperThread(int gpu)
    : shared_(std::make_shared<Shared>()),
      thread_(start_quiet_thread("meshard-nccl", [shared = shared_, gpu] {
        static_cast<void>(cudaSetDevice(gpu));
        shared->serve();
      })) {}

HelperThread::~HelperThread() {
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->must_stop = true;
  }
  shared_->wake.notify_one();
  result() ? thread_.join() : thread_.detach();
}

void HelperThread::start(std::function<ncclResult_t()> call) {
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->call = std::move(call);
    shared_->result.reset();
  }
  shared_->wake.notify_one();
}

std::optional<ncclResult_t> HelperThread::result() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->result;
}

}  // namespace meshard::detail
