#include "comm/nccl/fleet.hpp"

#include <algorithm>
#include <utility>

#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr Seconds kLongestWatchNap{0.1};

// NCCL's abort can itself wait for the other ranks of the node.
constexpr Seconds kPatienceForAborts{2.0};

/// Keeps this thread's queries from spoiling a graph that the application is capturing.
class OutsideCapture {
 public:
  OutsideCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

ncclResult_t state_of(const Communicator& communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t status = ncclCommGetAsyncError(communicator.handle, &state);
  return status == ncclSuccess ? state : status;
}

}  // namespace

Fleet::Fleet(CudaDevice& device, Watch& watch, const Log& log, const Launches::Options& options,
             bool watchdog)
    : device_(device), watch_(watch), log_(log), launches_(watch, options) {
  if (watchdog) watchdog_ = start_quiet_thread("meshard-watch", [this] { keep_watch(); });
  device_.watch(*this);
}

Fleet::~Fleet() { close(/*together=*/false); }

Communicator& Fleet::connect(const ncclUniqueId& id, int size, int rank, std::string label) {
  std::unique_lock lock(mutex_);
  Communicator& made = communicators_.emplace_back(nullptr, std::move(label));
  lock.unlock();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  issue(made, "starting NCCL",
        [&] { return ncclCommInitRankConfig(&made.handle, size, id, rank, &config); });
  return made;
}

bool Fleet::settled(const Communicator& communicator, std::string_view what, ncclResult_t status) {
  if (!accepted(status)) {
    fail(ErrorCode::nccl, "{}: {} failed: {}", communicator.label, what,
         describe_nccl_error(status));
  }
  if (status != ncclSuccess) return false;
  // Before 2.26, polling leaves this thread's state of the call behind, and a call on another
  // communicator crashes on it. Any other call on this one clears it.
  if (nccl_version() < NCCL_VERSION(2, 26, 0)) {
    int size = 0;
    ncclCommCount(communicator.handle, &size);
  }
  return true;
}

void Fleet::await(Communicator& communicator, std::string_view what) {
  Deadline deadline(device_.timeout());
  device_.spin([&] {
    // NCCL does the work on a thread that may share this core.
    std::this_thread::yield();
    const std::lock_guard lock(mutex_);
    const OnGpu current = device_.use();
    if (settled(communicator, what, state_of(communicator))) return true;
    if (deadline.expired()) {
      fail(ErrorCode::timeout,
           "{}: {} did not finish within {} s (NCCL_DEBUG=INFO shows how far it came)",
           communicator.label, what, deadline.limit().count());
    }
    return false;
  });
}

void Fleet::begin(const Call& call, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  launches_.begin(call, stream);
}

void Fleet::track(const Members& members, const Call& call, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  launches_.add(members, call, stream);
}

bool Fleet::poll() noexcept {
  const std::lock_guard lock(mutex_);
  if (device_.has_failed()) return false;
  try {
    const OnGpu current(device_.gpu());
    const OutsideCapture outside;
    launches_.retire();
    check_errors();
    launches_.check_deadline();
    return !launches_.empty();
  } catch (...) {
    const Error cause = current_error();
    // Before the abort, which makes pending work look finished.
    device_.set_failure(cause);
    log_.write(LogLevel::warn, "aborting NCCL: {}", cause.what());
    abort_all();
    return false;
  }
}

void Fleet::check_errors() const {
  for (const Communicator& communicator : communicators_) {
    const ncclResult_t state =
        communicator.handle != nullptr ? state_of(communicator) : ncclSuccess;
    if (accepted(state)) continue;
    if (launches_.empty()) {
      fail(ErrorCode::nccl, "{}: NCCL failed: {}", communicator.label, describe_nccl_error(state));
    }
    fail(ErrorCode::nccl, "{} was pending when NCCL failed: {}", launches_.describe_oldest(),
         describe_nccl_error(state));
  }
}

void Fleet::cancel(const Error& cause) noexcept {
  {
    const std::lock_guard lock(mutex_);
    device_.set_failure(cause);
    abort_all();
  }
  await_aborts();
}

void Fleet::fail_with(const Error& cause) {
  cancel(cause);
  device_.check_usable();
  throw Error(cause);
}

// It takes no lock of the fleet's, which its caller may hold.
Error Fleet::explain(const Error& cause) noexcept {
  try {
    std::vector<Entry> entries = watch_.recorder().snapshot().entries;
    std::erase_if(entries, [](const Entry& entry) { return entry.operation.lane == Lane::host; });
    const Entry* pending = oldest_pending(entries);
    const bool involves_peers =
        cause.code() == ErrorCode::timeout || cause.code() == ErrorCode::nccl;
    return involves_peers && pending != nullptr && cause.flight_record().empty()
               ? watch_.explain(cause, pending->operation, std::nullopt)
               : watch_.with_record(cause);
  } catch (...) {
    return current_error();
  }
}

// A thread each, because an abort waits for the whole GPU, and so for the other aborts.
void Fleet::abort_all() noexcept {
  for (Communicator& communicator : communicators_) {
    if (communicator.handle == nullptr) continue;
    ++*aborting_;
    const auto abort = [handle = std::exchange(communicator.handle, nullptr), gpu = device_.gpu(),
                        aborting = aborting_] {
      static_cast<void>(cudaSetDevice(gpu));
      ncclCommAbort(handle);
      --*aborting;
    };
    try {
      start_quiet_thread("meshard-abort", abort).detach();
    } catch (...) {
      abort();
    }
  }
}

void Fleet::await_aborts() const noexcept {
  Deadline deadline(kPatienceForAborts);
  while (*aborting_ > 0 && !deadline.expired()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Fleet::close(bool together) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
  }
  closing_.notify_one();
  if (watchdog_.joinable()) watchdog_.join();
  try {
    // In the order of their making, which all ranks share.
    for (Communicator& each : communicators_) {
      if (!together) break;
      issue(each, "ending NCCL", [&] { return ncclCommFinalize(each.handle); });
      const OnGpu current = device_.use();
      ncclCommDestroy(std::exchange(each.handle, nullptr));
    }
  } catch (const std::exception& error) {
    log_.write(LogLevel::error, "{}", first_line(error.what()));
  }
  abort_all();
  await_aborts();
  launches_.give_up();
}

void Fleet::keep_watch() {
  static_cast<void>(cudaSetDevice(device_.gpu()));
  const Seconds nap = std::min(kLongestWatchNap, device_.timeout() / 8);
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, nap, [this] { return closed_; })) {
    lock.unlock();
    poll();
    lock.lock();
  }
}

}  // namespace meshard::detail
