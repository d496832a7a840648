#include "comm/transports/nccl/communicator_manager.hpp"

#include <utility>

#include "core/quiet_thread.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

CommunicatorManager::CommunicatorManager(CudaDevice& device, Watchdog& watchdog, const Log& log,
                                         const Options& options)
    : device_(device),
      watchdog_(watchdog),
      log_(log),
      options_(options),
      launches_(watchdog, comparisons_, options.launches),
      monitor_may_call_mpi_(options.mpi_from_any_thread) {
  if (options.watchdog) {
    // The variable overrides a communicator's configuration.
    if (nccl_can_revoke() && nccl_setting("NCCL_COMM_BLOCKING") != "0")
      helper_ = std::make_unique<HelperThread>(device.gpu());
    start_monitor();
    watchdog_thread_ = start_quiet_thread("meshard-watch", [this] { run_watchdog(); });
  }
  device_.watch(*this);
}

CommunicatorManager::~CommunicatorManager() { close(/*together=*/false); }

template <class Done>
void CommunicatorManager::await(NcclCommunicator& communicator, std::string_view what,
                                const Done& done) {
  Deadline deadline(communicator.user->timeout);
  device_.spin([&] {
    // NCCL does the work on a thread that may share this core.
    std::this_thread::yield();
    const std::lock_guard lock(mutex_);
    const OnGpu current = device_.use();
    if (done()) return true;
    // NCCL may be connecting to a peer that has made another call.
    comparisons_.advance();
    launches_.check_refusals_of_launching(deadline.waited());
    if (deadline.expired()) {
      fail(ErrorCode::timeout,
           "{}: {} did not finish within {} s (NCCL_DEBUG=INFO shows how far it came)",
           label_of(communicator), what, deadline.limit().count());
    }
    return false;
  });
}

NcclCommunicator& CommunicatorManager::connect(const ncclUniqueId& id, int size, int rank,
                                               Scope& user, int most_channels) {
  std::unique_lock lock(mutex_);
  NcclCommunicator& made =
      communicators_.emplace_back(nullptr, user.shared_from_this(), Connections(size));
  lock.unlock();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = helper_ ? 1 : 0;
  if (most_channels > 0) config.maxCTAs = most_channels;
  const auto start = [=](ncclComm_t* handle) {
    ncclConfig_t changeable = config;
    return ncclCommInitRankConfig(handle, size, id, rank, &changeable);
  };
  if (helper_) {
    start_blocking(made, start);
  } else {
    issue(made, kStartingNccl, [&](ncclComm_t /*none*/) { return start(&made.handle); });
  }
  return made;
}

// Nothing can interrupt the start of a blocking communicator. After a timeout the helper stays in
// NCCL, so its call owns all that it uses, and aborts a communicator that comes too late.
void CommunicatorManager::start_blocking(NcclCommunicator& made,
                                         const std::function<ncclResult_t(ncclComm_t*)>& start) {
  try {
    const std::lock_guard calling(calling_mutex_);
    device_.check_usable();
    const std::shared_ptr<ncclComm_t> unclaimed(new ncclComm_t(), [](const ncclComm_t* handle) {
      if (*handle != nullptr) ncclCommAbort(*handle);
      delete handle;
    });
    helper_->start([=] { return start(unclaimed.get()); });
    await(made, kStartingNccl, [&] {
      if (const std::optional<ncclResult_t> status = helper_->result()) {
        if (*unclaimed != nullptr) made.handle = std::exchange(*unclaimed, nullptr);
        check_accepted(made, kStartingNccl, *status);
        return is_ready(made, kStartingNccl);
      }
      return false;
    });
  } catch (...) {
    fail_with(current_error());
  }
}

void CommunicatorManager::run(NcclCommunicator& communicator, std::string_view what,
                              const Calls& calls, bool may_connect) {
  const std::lock_guard calling(calling_mutex_);
  std::unique_lock lock(mutex_);
  const OnGpu current = device_.use();
  ncclComm_t handle = communicator.handle;
  ncclResult_t status = ncclSuccess;
  if (device_.is_capturing()) communicator.was_captured = true;
  if (helper_) {
    *communicator.is_in_a_call = true;
    lock.unlock();
    const auto call = [&] {
      const ncclResult_t result = calls(handle);
      *communicator.is_in_a_call = false;
      return result;
    };
    status = may_connect ? run_on_helper(communicator, what, std::cref(call)) : call();
    lock.lock();
    device_.check_usable();
  } else {
    status = calls(handle);
  }
  check_accepted(communicator, what, status);
  // ncclSuccess from the call proves nothing: ncclCommWindowRegister returns it while the
  // registration is still in progress. And nccl.conf can override the choice of blocking.
  if (is_ready(communicator, what)) return;
  lock.unlock();
  await(communicator, what, [&] { return is_ready(communicator, what); });
}

ncclResult_t CommunicatorManager::run_on_helper(NcclCommunicator& communicator,
                                                std::string_view what,
                                                const std::function<ncclResult_t()>& call) {
  helper_->start(call);
  try {
    await(communicator, what, [&] { return helper_->result().has_value(); });
  } catch (...) {
    // The call uses this thread's stack. If the abort does not end it, the monitor ends the
    // process.
    cancel(current_error());
    while (!helper_->result()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    throw;
  }
  return helper_->result().value_or(ncclInternalError);
}

void CommunicatorManager::set_user(NcclCommunicator& communicator, Scope& user) {
  if (communicator.user.get() == &user) return;
  const std::lock_guard lock(mutex_);
  communicator.user = user.shared_from_this();
}

std::string CommunicatorManager::label_of(const NcclCommunicator& communicator) const {
  return fmt::format("{}: {}", options_.self_label, communicator.user->label);
}

ncclResult_t CommunicatorManager::state_of(const NcclCommunicator& communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t status = ncclCommGetAsyncError(communicator.handle, &state);
  return status == ncclSuccess ? state : status;
}

void CommunicatorManager::check_accepted(const NcclCommunicator& communicator,
                                         std::string_view what, ncclResult_t status) const {
  if (accepted(status)) return;
  fail(ErrorCode::nccl, "{}: {} failed: {}", label_of(communicator), what,
       describe_nccl_error(status));
}

bool CommunicatorManager::is_ready(const NcclCommunicator& communicator,
                                   std::string_view what) const {
  const ncclResult_t state = state_of(communicator);
  check_accepted(communicator, what, state);
  if (state != ncclSuccess) return false;
  // Before NCCL 2.26, polling leaves the finished call's thread-local state behind, and a call on
  // another communicator crashes on that state. Any other call on this communicator clears it.
  if (nccl_version() < NCCL_VERSION(2, 26, 0)) {
    int size = 0;
    ncclCommCount(communicator.handle, &size);
  }
  return true;
}

// `begin` and `track` record their CUDA events outside the lock. cudaEventRecord blocks while the
// GPU's queue is full, and if a stuck collective keeps the queue full, the watchdog needs the lock
// to abort that collective.
Comparisons::Ticket CommunicatorManager::begin(const ComparedGroup& group, const TrackedCall& call,
                                               std::uint64_t slices, cudaStream_t stream) {
  Launches::Launch* launch = nullptr;
  {
    const std::lock_guard lock(mutex_);
    launching_timeout_ = call.record->operation.scope->timeout.load();
    launch = &launches_.prepare(group.members, call, stream);
    const bool was_forwarding = comparisons_.has_to_forward();
    launch->comparison = comparisons_.start(group, launch->call, slices);
    comparisons_.advance();
    if (!was_forwarding && comparisons_.has_to_forward()) wake_watchdog_.notify_one();
  }
  launch->record_start();
  return launch->comparison;
}

std::shared_ptr<const Marker> CommunicatorManager::track() {
  for (const Launches::Launch& launch : launches_.launching()) launch.record_end();
  std::shared_ptr<const Marker> end = launches_.launching().back().done;
  {
    const std::lock_guard lock(mutex_);
    launches_.add();
    if ((options_.watchdog && options_.mpi_from_any_thread) || comparisons_.latest_is_sent())
      return end;
  }
  // This rank is so far ahead of a peer that MPI has kept a message back. No thread would send it
  // while the application waits in CUDA, and the peer may need it before it makes its next call.
  device_.wait("sending a call's signature", {}, [&] {
    const std::lock_guard lock(mutex_);
    return comparisons_.latest_is_sent();
  });
  return end;
}

void CommunicatorManager::close(bool together) noexcept {
  if (closed_.exchange(true)) return;
  try {
    // In the order of creation, which is the same on all ranks.
    std::vector<NcclCommunicator*> all;
    for (NcclCommunicator& each : communicators_) all.push_back(&each);
    if (together) destroy(all);
  } catch (const std::exception& error) {
    log_.write(LogLevel::error, "{}", first_line(error.what()));
  }
  stop_watchdog();
  {
    const std::lock_guard lock(mutex_);
    // Another thread may be waiting for work, which looks finished after the abort.
    if (!launches_.empty()) device_.set_failure(context_ended());
    abort_all();
    launches_.watch_barriers(nullptr);
  }
  await_aborts();
  {
    const std::lock_guard launching(device_.launch_order().mutex);
    const std::lock_guard lock(mutex_);
    comparisons_.cancel();
    launches_.give_up();
  }
  const std::lock_guard exiting(exit_mutex_);
  monitor_may_call_mpi_ = false;
  if (monitor_) monitor_->stop_when_idle();
}

// ncclCommFinalize can wait for the peers, and ncclCommDestroy blocks until the node's other ranks
// have finalized. ncclCommDestroy runs under the lock on purpose: if a rank never finalizes, the
// watchdog thread blocks on the lock, and the monitor ends the process.
void CommunicatorManager::destroy(const std::vector<NcclCommunicator*>& communicators) {
  for (NcclCommunicator* each : communicators)
    issue(*each, "ending NCCL", [](ncclComm_t comm) { return ncclCommFinalize(comm); });
  const std::lock_guard lock(mutex_);
  const OnGpu current = device_.use();
  for (NcclCommunicator* each : communicators) {
    ncclCommDestroy(each->handle);
    communicators_.remove_if([&](const NcclCommunicator& known) { return &known == each; });
    // Restarts the monitor's deadline, so that each communicator gets the whole time limit.
    if (watchdog_rounds_ != 0) ++watchdog_rounds_;
  }
}

}  // namespace meshard::detail
