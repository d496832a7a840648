// How a failure on a GPU is found, and how it ends NCCL's work or, at worst, the process.

#include <algorithm>
#include <utility>

#include "comm/transports/nccl/communicator_manager.hpp"
#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr Seconds kLongestWatchdogSleep{0.1};

// How long the application's thread waits for NCCL's abort. The abort can wait for the node's other
// ranks, and they learn of the failure only after this thread has gone on.
constexpr Seconds kLongestWaitForAborts{2.0};

// How long signatures that all ranks have sent may take to arrive.
constexpr Seconds kLongestWaitForSignatures{0.5};

constexpr Seconds kTimeForACallToReturn{0.05};

// An abort counts as stuck after the context's timeout, clamped to these bounds.
constexpr Seconds kLeastTimeToAbort{5.0};
constexpr Seconds kMostTimeToAbort{30.0};

/// Keeps this thread's CUDA queries from invalidating a graph that the application is capturing.
class OutsideCapture {
 public:
  OutsideCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void abort_communicator(ncclComm_t handle, const std::atomic<bool>& is_in_a_call,
                        bool was_captured) {
  const auto nap = [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); };
  // A revoke frees some of what a call uses, though only after the GPU's work has ended. So it is
  // kept for calls that are stuck.
  for (Deadline deadline(kTimeForACallToReturn); is_in_a_call && !deadline.expired();) nap();
  if (is_in_a_call) {
    revoke(handle);
    while (is_in_a_call) nap();
    // After a revoke, an abort no longer waits for graphs, whose destructors would then write to
    // the freed communicator. The revoke has stopped its work, so only its memory is lost.
    if (was_captured) return;
  }
  ncclCommAbort(handle);
}

}  // namespace

RemoteWork::Status CommunicatorManager::poll(const AwaitedWork& awaited) noexcept {
  const std::lock_guard lock(mutex_);
  return poll_locked(awaited, /*may_call_mpi=*/true);
}

RemoteWork::Status CommunicatorManager::poll_locked(const AwaitedWork& awaited,
                                                    bool may_call_mpi) noexcept {
  if (device_.has_failed()) return {};
  try {
    const OnGpu current(device_.gpu());
    const OutsideCapture outside;
    if (may_call_mpi) comparisons_.advance();
    launches_.retire();
    check_errors();
    launches_.check_deadline(may_call_mpi);
    return {.is_pending = !launches_.empty(),
            .has_unverified_results = launches_.has_unverified_results(awaited)};
  } catch (...) {
    const Error cause = may_call_mpi ? mismatch_behind(current_error()) : current_error();
    // Record the failure first, because the abort makes pending work look finished.
    device_.set_failure(cause);
    log_.write(LogLevel::info, "aborting NCCL: {}", cause.what());
    abort_all();
    return {};
  }
}

void CommunicatorManager::check_errors() const {
  for (const NcclCommunicator& communicator : communicators_) {
    if (communicator.handle == nullptr) continue;
    const ncclResult_t state = state_of(communicator);
    if (accepted(state)) continue;
    if (launches_.empty()) {
      fail(ErrorCode::nccl, "{}: NCCL failed: {}", label_of(communicator),
           describe_nccl_error(state));
    }
    fail(ErrorCode::nccl, "{} was pending when NCCL failed: {}", launches_.describe_oldest(),
         describe_nccl_error(state));
  }
}

// Returns the mismatch that caused an NCCL error, if there is one. A peer that finds a mismatch
// aborts NCCL, and the resulting error can arrive here before the signatures do.
Error CommunicatorManager::mismatch_behind(const Error& error) noexcept {
  if (error.code() != ErrorCode::nccl || device_.has_failed()) return error;
  try {
    for (Deadline deadline(kLongestWaitForSignatures);
         !comparisons_.all_have_passed() && !deadline.expired();) {
      comparisons_.advance();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (...) {
    return current_error();
  }
  return error;
}

void CommunicatorManager::cancel(const Error& cause) noexcept {
  {
    const std::lock_guard lock(mutex_);
    device_.set_failure(cause);
    abort_all();
  }
  await_aborts();
}

void CommunicatorManager::fail_with(const Error& error) {
  std::unique_lock lock(mutex_);
  const Error cause = mismatch_behind(error);
  lock.unlock();
  cancel(cause);
  device_.check_usable();
  throw Error(cause);
}

// This must not take `mutex_`, which its caller may hold.
Error CommunicatorManager::explain(const Error& cause) noexcept {
  try {
    // The mismatch was stored before the device failed, and never changes.
    if (const auto& found = comparisons_.mismatch(); cause.code() == ErrorCode::mismatch && found) {
      return watchdog_.with_record(prefixed(
          found->call, watchdog_.with_source_names(found->disagreement, /*may_call_mpi=*/true)));
    }
    std::vector<Entry> entries = watchdog_.recorder().snapshot().entries;
    std::erase_if(entries,
                  [](const Entry& entry) { return entry.operation.call_kind == CallKind::host; });
    const Entry* pending = oldest_pending(entries);
    const bool involves_peers =
        cause.code() == ErrorCode::timeout || cause.code() == ErrorCode::nccl;
    return involves_peers && pending != nullptr && cause.flight_record().empty()
               ? watchdog_.explain(cause, pending->operation, std::nullopt)
               : watchdog_.with_record(cause);
  } catch (...) {
    return current_error();
  }
}

// Each abort gets its own thread, because an abort waits for the whole GPU, and so for the other
// aborts.
void CommunicatorManager::abort_all() noexcept {
  // First, since the work behind an aborted collective must not offer its garbage to the peers.
  launches_.abort_barriers();
  for (NcclCommunicator& communicator : communicators_) {
    if (communicator.handle == nullptr) continue;
    // An idle GPU cannot be stuck. Its abort may only wait for peers that are still computing.
    if (launches_.gpu_is_busy() || device_.has_failed()) abort_has_deadline_ = true;
    start_aborting([handle = std::exchange(communicator.handle, nullptr),
                    is_in_a_call = communicator.is_in_a_call,
                    was_captured = communicator.was_captured] {
      abort_communicator(handle, *is_in_a_call, was_captured);
    });
  }
  // Beside the aborts, which wait for this. It can itself wait for a launch that they set free.
  if (!device_.graphs()->empty())
    start_aborting([graphs = device_.graphs()] { graphs->destroy_all(); });
}

template <class Step>
void CommunicatorManager::start_aborting(const Step& step) noexcept {
  ++*aborting_;
  const auto run = [step, gpu = device_.gpu(), aborting = aborting_] {
    static_cast<void>(cudaSetDevice(gpu));
    step();
    --*aborting;
  };
  try {
    if (!monitor_) start_monitor();
    start_quiet_thread("meshard-abort", run).detach();
  } catch (...) {
    run();
  }
}

void CommunicatorManager::await_aborts() const noexcept {
  Deadline deadline(kLongestWaitForAborts);
  while (*aborting_ > 0 && !deadline.expired()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void CommunicatorManager::run_watchdog() {
  watchdog_rounds_ = 1;
  static_cast<void>(cudaSetDevice(device_.gpu()));
  const Seconds longest_sleep = std::min(kLongestWatchdogSleep, device_.timeout() / 8);
  Clock::time_point forwarding_since;
  std::unique_lock lock(mutex_);
  while (!watchdog_must_stop_) {
    if (comparisons_.has_to_forward() && !device_.has_failed()) {
      wake_watchdog_.wait_for(lock, nap_after(Clock::now() - forwarding_since));
    } else {
      wake_watchdog_.wait_for(lock, longest_sleep);
      forwarding_since = Clock::now();
    }
    if (!watchdog_must_stop_ && !device_.has_failed()) {
      poll_locked({}, options_.mpi_from_any_thread);
      watchdog_found_failure_ = device_.has_failed();
    }
    ++watchdog_rounds_;
  }
  watchdog_rounds_ = 0;
}

void CommunicatorManager::stop_watchdog() noexcept {
  {
    const std::lock_guard lock(mutex_);
    watchdog_must_stop_ = true;
  }
  wake_watchdog_.notify_one();
  if (watchdog_thread_.joinable()) watchdog_thread_.join();
}

void CommunicatorManager::start_monitor() {
  const auto time_to_abort = [this] {
    return std::clamp(device_.timeout(), kLeastTimeToAbort, kMostTimeToAbort);
  };
  const auto time_to_respond = [this] { return std::max(device_.timeout(), kLeastTimeToAbort); };
  // NCCL may block behind a call whose group has a longer timeout than the context.
  const auto time_to_return = [this, time_to_respond] {
    return std::max(time_to_respond(), launching_timeout_.load());
  };
  const auto abort_is_running = [this] { return abort_has_deadline_ && *aborting_ > 0; };
  const auto watchdog_is_blocked = [this, seen = std::uint64_t{0}]() mutable {
    const std::uint64_t before = std::exchange(seen, watchdog_rounds_);
    return seen != 0 && seen == before;
  };
  // The application may be waiting for the lost rank in MPI, or computing on garbage.
  const auto error_is_unread = [this] {
    return watchdog_found_failure_ && !closed_ && !device_.failure_was_read();
  };
  monitor_.emplace(
      std::vector<HangMonitor::Rule>{
          {abort_is_running, time_to_abort, "NCCL's abort did not finish"},
          {watchdog_is_blocked, time_to_return, "a call of CUDA or NCCL did not return"},
          {error_is_unread, time_to_respond, "no call of meshard's received this error"}},
      [this](const std::string& complaint) { end_process(complaint); });
}

void CommunicatorManager::end_process(const std::string& complaint) noexcept {
  const std::lock_guard lock(exit_mutex_);
  device_.set_failure(
      {ErrorCode::timeout, fmt::format("{}: GPU {} is stuck", options_.self_label, device_.gpu())});
  const Error report = watchdog_.with_record(*device_.failure(monitor_may_call_mpi_));
  watchdog_.exit_at_once(suffixed(report, complaint + ", so meshard ends the process"),
                         monitor_may_call_mpi_);
}

}  // namespace meshard::detail
