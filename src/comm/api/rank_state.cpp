#include "comm/api/rank_state.hpp"

#include "comm/api/request_state.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"

namespace meshard::detail {

void RankState::read_settings(const ContextOptions& options) {
  int level = 0;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  services_.mpi_from_any_thread = level == MPI_THREAD_MULTIPLE;
  settings_ = resolve_settings(options);
  if (settings_.progress == ProgressMode::thread && !services_.mpi_from_any_thread) {
    refuse(
        "the progress mode \"thread\" (MESHARD_PROGRESS) needs MPI_THREAD_MULTIPLE; ask "
        "MPI_Init_thread for it, or use the mode \"auto\"");
  }
  if (!settings_.flight_record.empty()) watchdog_.keep_record_in(settings_.flight_record);
  if (!settings_.trace.empty()) trace().turn_on(settings_.trace_events);
}

void RankState::set_topology(Topology topology, bool is_complete) {
  topology_ = std::move(topology);
  log_ = Log(settings_.log, topology_.describe_self());
  // Watchdog::poll calls MPI, which also advances the application's own MPI messages. A peer may be
  // waiting for one of those before it joins this rank's call.
  const auto while_waiting = [this] {
    watchdog_.poll();
    if (settings_.is_interrupted && settings_.is_interrupted())
      fail(ErrorCode::cancelled, "the wait was interrupted");
  };
  engine().configure({.progress_thread = settings_.progress != ProgressMode::caller,
                      .may_spin = is_complete && topology_.has_a_core_each(),
                      .while_waiting = while_waiting});
}

void RankState::set_gpu(std::unique_ptr<GpuContext> gpu) {
  gpu_ = std::move(gpu);
  gpu_requests_ = std::make_unique<GpuRequests>(gpu_->device(), watchdog_.recorder());
}

AnyDevice& RankState::device(Device kind) {
  if (kind == Device::host) return host_;
  if (!gpu_)
    refuse("this needs a GPU, but the context was made without {{.device = Device::cuda}}");
  return gpu_->device();
}

void RankState::drain_gpu() {
  if (!gpu_) return;
  gpu_requests_->launch_held();
  gpu_->drain();
}

// A peer may be waiting for a held message before it comes to the set-up.
SetupLock RankState::lock_setup() {
  if (gpu_requests_) gpu_requests_->launch_held();
  return SetupLock(setup_mutex_);
}

void RankState::check_place(ConstView view, std::string_view role) {
  // With a GPU, host views are checked too, to catch GPU memory that is passed as host memory.
  device(gpu_ ? Device::cuda : view.device()).check_place(view, role);
}

void RankState::check_running() const {
  if (has_ended()) fail(ErrorCode::misuse, "the context has ended, or MPI was finalized");
}

Request RankState::start_request(Device kind, DeviceStream* after,
                                 const std::function<void(DeviceStream&)>& enqueue) {
  check_running();
  return Access::make<Request>(std::make_shared<RequestState>(share(), kind, after, enqueue));
}

std::optional<Error> RankState::failure() const {
  if (std::optional<Error> cause = ledger_.failure()) return cause;
  const Error* cause = gpu_ ? gpu_->failure() : nullptr;
  return cause != nullptr ? std::optional(*cause) : std::nullopt;
}

bool RankState::waits_may_hang() { return !has_ended() && !engine().idle() && failure(); }

void RankState::retire_unless_safe(std::shared_ptr<void> owner) {
  if (std::uncaught_exceptions() == 0 && !waits_may_hang()) return;
  const std::lock_guard lock(retired_mutex_);
  if (!has_ended()) retired_.push_back(std::move(owner));
}

void RankState::release_retired() {
  if (waits_may_hang()) return;
  const std::lock_guard lock(retired_mutex_);
  retired_.clear();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
bool RankState::stop(bool together, const Error& cause) noexcept {
  if (has_ended_.exchange(true)) return false;
  // Closing the GPU can take seconds, in which host work must not touch buffers that unwinding has
  // freed.
  engine().park();
  if (gpu_) {
    gpu_requests_->drop_held(cause);
    gpu_->close(together);
  }
  engine().stop(cause);
  return true;
}

}  // namespace meshard::detail
