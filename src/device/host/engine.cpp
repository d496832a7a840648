#include "device/host/engine.hpp"

#include <algorithm>
#include <exception>

#include "core/fail.hpp"
#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

// Between calls of `while_waiting` from the application's polls. It probes for a message from any
// rank, which in Open MPI takes time in proportion to the number of ranks.
constexpr std::chrono::milliseconds kBetweenChecks{1};

}  // namespace

Engine::ProgressGuard::ProgressGuard(Engine& engine)
    : engine_(engine), lock_(engine.mutex_, std::try_to_lock) {
  if (!lock_) {
    // So that a busy progress thread lets go. Relaxed: it is a hint, and the lock orders all data.
    engine_.contenders_.fetch_add(1, std::memory_order_relaxed);
    lock_.lock();
    engine_.contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  ++engine_.guards_;
}

Engine::ProgressGuard::~ProgressGuard() {
  const bool last = --engine_.guards_ == 0;
  engine_.held_ = std::uncaught_exceptions() > 0;
  const bool work_left = last && !engine_.idle();
  lock_.unlock();
  if (work_left) engine_.wake_.notify_one();
}

void Engine::ProgressGuard::advance_once() {
  if (engine_.advance(Poller::caller)) return;
  const Clock::time_point now = Clock::now();
  if (now < engine_.next_check_) return;
  engine_.next_check_ = now + kBetweenChecks;
  run_while_waiting();
}

void Engine::ProgressGuard::pause(Backoff& backoff) {
  if (backoff.has_time_to_spare()) run_while_waiting();
  lock_.unlock();
  backoff.pause();
  lock_.lock();
}

void Engine::ProgressGuard::run_while_waiting() {
  try {
    if (engine_.options_.while_waiting) engine_.options_.while_waiting();
  } catch (...) {
    // The caller will assume that the work it waited for has ended, and may free its buffers.
    engine_.cancel_all(current_error());
    engine_.note_failure_thrown();
    throw;
  }
}

void Engine::stop() noexcept {
  {
    const ProgressGuard guard(*this);
    stopped_ = true;
    options_ = {};
    cancel_all(Error(ErrorCode::cancelled, "the context ended before this work was done"));
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Engine::cancel_all(const Error& cause) noexcept {
  for (TaskQueue* queue : queues_) queue->cancel(cause);
}

void Engine::attach(TaskQueue& queue) {
  check_running();
  if (options_.progress_thread && !thread_.joinable()) {
    thread_ = start_quiet_thread("meshard", [this] { serve(); });
  }
  queues_.push_back(&queue);
}

void Engine::detach(TaskQueue& queue) { std::erase(queues_, &queue); }

void Engine::check_running() const {
  if (stopped_) fail(ErrorCode::misuse, "the context has ended, or MPI was finalized");
}

bool Engine::advance(Poller poller) {
  bool changed = false;
  for (TaskQueue* queue : queues_) changed = queue->advance(poller) || changed;
  return changed;
}

bool Engine::idle() const {
  return std::all_of(queues_.begin(), queues_.end(),
                     [](const TaskQueue* queue) { return queue->idle(); });
}

void Engine::serve() {
  std::unique_lock lock(mutex_);
  Clock::time_point stalled_since = Clock::now();
  while (!stopped_) {
    if (guards_ > 0 || contenders_.load(std::memory_order_relaxed) > 0 || held_ || idle()) {
      wake_.wait(lock);
      stalled_since = Clock::now();
    } else if (advance(Poller::background)) {
      stalled_since = Clock::now();
    } else {
      wake_.wait_for(lock, nap_after(Clock::now() - stalled_since));
    }
  }
}

}  // namespace meshard::detail
