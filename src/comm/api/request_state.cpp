#include "comm/api/request_state.hpp"

#include <mutex>
#include <vector>

namespace meshard::detail {
namespace {

thread_local int callbacks_on_this_thread = 0;

}  // namespace

bool is_in_request_callback() { return callbacks_on_this_thread > 0; }

/// A request's result, its callbacks, and the objects that it keeps alive. Any thread may use it.
/// It is separate from RequestState because a detached request outlives its handles.
class RequestState::Completion {
 public:
  explicit Completion(Log log) : log_(std::move(log)) {}

  [[nodiscard]] bool has_begun() const { return has_begun_; }

  /// Stores the result and runs the callbacks. Only the first call does so; a call on another
  /// thread returns when the callbacks have run.
  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
  void finish(const std::optional<Error>& error) noexcept {
    // Destroyed last and outside the lock, since they may hold the request itself.
    std::vector<Request::Callback> callbacks;
    std::vector<std::shared_ptr<const void>> kept;
    const std::lock_guard lock(mutex_);
    if (has_begun_.exchange(true)) return;
    error_ = error;
    callbacks = std::move(callbacks_);
    kept = std::move(kept_);
    for (const Request::Callback& callback : callbacks) run(callback);
    kept.clear();
  }

  void then(Request::Callback callback) {
    const std::lock_guard lock(mutex_);
    has_begun_ ? run(callback) : callbacks_.push_back(std::move(callback));
  }

  void keep(std::shared_ptr<const void> owner) {
    const std::lock_guard lock(mutex_);
    if (!has_begun_) kept_.push_back(std::move(owner));
  }

  void throw_if_failed() {
    const std::lock_guard lock(mutex_);
    if (error_) throw Error(*error_);
    if (callback_error_) throw Error(*callback_error_);
  }

  [[nodiscard]] bool call_has_failed() {
    const std::lock_guard lock(mutex_);
    return error_.has_value();
  }

 private:
  void run(const Request::Callback& callback) {
    ++callbacks_on_this_thread;
    try {
      callback(error_ ? &*error_ : nullptr);
    } catch (...) {
      const Error error = prefixed("a request's callback threw", current_error());
      log_.write(LogLevel::error, "{}", first_line(error.what()));
      if (!callback_error_) callback_error_ = error;
    }
    --callbacks_on_this_thread;
  }

  Log log_;
  std::recursive_mutex mutex_;  ///< Recursive, since a callback may use its own request.
  std::atomic<bool> has_begun_ = false;
  std::optional<Error> error_;
  std::optional<Error> callback_error_;
  std::vector<Request::Callback> callbacks_;
  std::vector<std::shared_ptr<const void>> kept_;
};

/// Completes a request from the progress engine, even if no thread tests it or waits for it.
class RequestState::CompletionTask final : public Task {
 public:
  explicit CompletionTask(const RequestState& request)
      : engine_(&request.rank_->engine()),
        mpi_from_any_thread_(request.rank_->services().mpi_from_any_thread),
        gpu_work_(request.gpu_work_),
        done_(request.done_),
        completion_(request.completion_) {}

  Progress poll(Poller poller) override {
    if (completion_->has_begun()) return Progress::done;
    if (gpu_work_) {
      // Querying a GPU event also advances the comparison of signatures, which calls MPI.
      if (!gpu_work_->is_launched || (poller != Poller::caller && !mpi_from_any_thread_))
        return Progress::blocked;
      if (gpu_work_->error) throw Error(*gpu_work_->error);
    }
    if (!done_->query()) return Progress::blocked;
    post(std::nullopt);
    return Progress::done;
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
  void cancel(const Error& cause) noexcept override { post(cause); }

 private:
  void post(const std::optional<Error>& error) {
    engine_->post([completion = completion_, error] { completion->finish(error); });
  }

  Engine* engine_;
  bool mpi_from_any_thread_;
  std::shared_ptr<GpuWork> gpu_work_;
  std::shared_ptr<DeviceEvent> done_;
  std::shared_ptr<Completion> completion_;
};

RequestState::RequestState(std::shared_ptr<RankState> rank, Device kind, DeviceStream* after,
                           const std::function<void(DeviceStream&)>& enqueue)
    : rank_(std::move(rank)), completion_(std::make_shared<Completion>(rank_->log())) {
  AnyDevice& device = rank_->device(kind);
  if (kind != Device::host) {
    gpu_work_ =
        rank_->gpu_requests()->start(after != nullptr ? *after : device.caller_stream(), enqueue);
    done_ = gpu_work_->done;
    return;
  }
  host_stream_ = std::make_shared<HostStream>(rank_->host_device().shared_engine(), "request",
                                              HostStream::Kind::queued);
  done_ = device.make_event();
  if (after != nullptr) {
    after->record(*done_);
    host_stream_->wait(*done_);
  }
  enqueue(*host_stream_);
  host_stream_->detach();
  host_stream_->record_and_start(*done_);
}

RequestState::~RequestState() {
  if (is_detached_ || completion_->has_begun()) return;
  if (std::uncaught_exceptions() > exceptions_at_birth_) {
    cancel(/*is_unwinding=*/true);
  } else {
    // Discarding the error loses nothing: the call's group stores it.
    rank_->engine().swallow_failure_of([this] { wait(); });
  }
}

void RequestState::launch_if_held() {
  if (!gpu_work_) return;
  if (!gpu_work_->is_launched) rank_->gpu_requests()->launch_held();
  if (gpu_work_->error) throw Error(*gpu_work_->error);
}

template <class IsDone>
bool RequestState::complete_if(const IsDone& is_done) {
  std::optional<Error> error;
  try {
    if (!completion_->has_begun()) {
      launch_if_held();
      if (!is_done()) return false;
    }
  } catch (...) {
    error = current_error();
  }
  completion_->finish(error);
  if (completion_->call_has_failed()) {
    rank_->engine().mark_failure_thrown();
    rank_->engine().park();
  }
  completion_->throw_if_failed();
  return true;
}

bool RequestState::test() {
  return complete_if([this] { return done_->reached(); });
}

void RequestState::wait() {
  complete_if([this] {
    done_->synchronize();
    return true;
  });
}

std::shared_ptr<DeviceEvent> RequestState::event() {
  launch_if_held();
  return done_;
}

void RequestState::then(Request::Callback callback) {
  if (!callback) refuse("a request's callback is empty");
  add_completion_task();
  completion_->then(std::move(callback));
}

void RequestState::keep(std::shared_ptr<const void> owner) {
  completion_->keep(std::move(owner));
  add_completion_task();
}

void RequestState::detach() {
  // The call's errors quote the stream's name.
  keep(host_stream_);
  is_detached_ = true;
}

void RequestState::add_completion_task() {
  if (completion_->has_begun() || has_completion_task_.exchange(true)) return;
  if (rank_->has_ended()) {
    // The call has finished or has been dropped, so this does not block.
    rank_->engine().swallow_failure_of([this] { wait(); });
    return;
  }
  CompletionTask task(*this);
  rank_->engine().submit(rank_->engine().make_queue(), task);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void RequestState::cancel(bool is_unwinding) noexcept {
  if (completion_->has_begun()) return;
  const Error cause(ErrorCode::cancelled, is_unwinding
                                              ? "a request was dropped because of an exception"
                                              : "a request was cancelled");
  if (is_unwinding) rank_->engine().park();
  host_stream_ ? host_stream_->cancel(cause) : cancel_on_gpu(cause, is_unwinding);
  std::optional<Error> error;
  try {
    if (gpu_work_ && gpu_work_->error) throw Error(*gpu_work_->error);
    if (!done_->query()) error = cause;
  } catch (...) {
    error = current_error();
  }
  completion_->finish(error);
}

// Launched GPU work can be ended only by aborting all NCCL communicators, which fails the context.
// So during unwinding, the work first gets a second to finish.
void RequestState::cancel_on_gpu(const Error& cause, bool is_unwinding) noexcept {
  try {
    for (Deadline grace(Seconds(1)); gpu_work_->is_launched;) {
      if (gpu_work_->error || done_->query()) return;
      if (!is_unwinding || grace.expired()) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (...) {
    // The GPU has failed or is closed, so the work has ended.
    return;
  }
  rank_->gpu_requests()->drop_held(cause);
  rank_->gpu()->cancel(cause);
  rank_->engine().mark_failure_thrown();
}

}  // namespace meshard::detail
