#include "device/host/engine.hpp"

#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

// The least time between two calls of `while_waiting` from advance_once. That hook probes for a
// message from any rank, which in Open MPI takes time in proportion to the number of ranks.
constexpr std::chrono::milliseconds kBetweenChecks{1};

}  // namespace

Engine::Waiting::~Waiting() {
  engine_.ticks_waited_.fetch_add((Clock::now() - start_).count(), std::memory_order_relaxed);
  // An exception is leaving the wait. Park the progress thread before it can wake up.
  if (std::uncaught_exceptions() > exceptions_at_birth_) engine_.parked_ = true;
  if (--engine_.waiters_ == 0 && (!engine_.idle() || engine_.has_callbacks_))
    engine_.wake_progress_thread();
}

Error context_ended(std::string_view reason) {
  return {ErrorCode::cancelled, fmt::format("the context ended before this work was done{}{}",
                                            reason.empty() ? "" : ": ", reason)};
}

void Engine::stop(const Error& cause) noexcept {
  stopped_ = true;
  wake_progress_thread();
  if (thread_.joinable()) {
    // A request may keep the context's owner, and the progress thread cannot join itself.
    if (thread_.get_id() != std::this_thread::get_id()) thread_.join();
  }
  cancel_all(cause);
}

void Engine::report_stopped() {
  fail(ErrorCode::misuse, "the context has ended, or MPI was finalized");
}

std::shared_ptr<TaskQueue> Engine::make_queue() {
  check_running();
  if (options_.progress_thread) {
    std::call_once(starting_thread_, [this] {
      thread_ = start_quiet_thread("meshard", [this] { run_progress_thread(); });
    });
  }
  // Without a progress thread, nothing else may come to free the queues that have finished.
  if (const std::unique_lock helping(helper_lock_, std::try_to_lock); helping && idle()) {
    for_each_listed([](TaskQueue& /*queue*/) {});
  }
  return std::make_shared<TaskQueue>(busy_queues_);
}

void Engine::add_to_list(const std::shared_ptr<TaskQueue>& queue) {
  queue->listed_self_ = queue;
  ++listed_queues_;
  queue->next_listed_ = newly_listed_.load();
  while (!newly_listed_.compare_exchange_weak(queue->next_listed_, queue.get())) {
  }
}

// The caller holds helper_lock_. A queue that is idle after `body` has run leaves the list.
template <class Body>
void Engine::for_each_listed(const Body& body) {
  TaskQueue* added = newly_listed_.load() != nullptr ? newly_listed_.exchange(nullptr) : nullptr;
  for (TaskQueue** link = &listed_; *link != nullptr || added != nullptr;) {
    if (*link == nullptr) {
      // Append the new queues oldest first, since a group's calls finish in that order.
      while (added != nullptr) {
        TaskQueue* const newest = std::exchange(added, added->next_listed_);
        newest->next_listed_ = std::exchange(*link, newest);
      }
    }
    TaskQueue& queue = **link;
    body(queue);
    TaskQueue* const next = queue.next_listed_;
    if (queue.unlist_if_idle()) {
      *link = next;
      --listed_queues_;
    } else {
      link = &queue.next_listed_;
    }
  }
}

bool Engine::advance_listed(Poller poller) {
  bool changed = false;
  if (const std::unique_lock helping(helper_lock_, std::try_to_lock); helping) {
    // `park` sets its flag and then takes this lock, so no background poll starts after `park` has
    // returned.
    if (poller == Poller::background && parked_) return false;
    for_each_listed([&](TaskQueue& queue) {
      if (queue.waiters_.load(std::memory_order_relaxed) == 0)
        changed = queue.advance(poller) || changed;
    });
  }
  run_callbacks();
  return changed;
}

void Engine::wait_for(TaskQueue& queue, std::uint64_t mark) {
  ++queue.waiters_;
  try {
    wait([&] {
      if (queue.reached(mark)) return Progress::done;
      return queue.advance(Poller::caller) ? Progress::advanced : Progress::blocked;
    });
  } catch (...) {
    --queue.waiters_;
    throw;
  }
  --queue.waiters_;
}

void Engine::advance_once() {
  unpark();
  if (advance(Poller::caller)) return;
  const Clock::time_point now = Clock::now();
  if (now < next_check_.load(std::memory_order_relaxed)) return;
  next_check_.store(now + kBetweenChecks, std::memory_order_relaxed);
  run_while_waiting();
}

void Engine::post(std::function<void()> callback) {
  const std::lock_guard lock(callbacks_mutex_);
  callbacks_.push_back(std::move(callback));
  has_callbacks_ = true;
}

void Engine::run_callbacks() {
  if (!has_callbacks_) return;
  std::unique_lock lock(callbacks_mutex_);
  const std::vector<std::function<void()>> due = std::exchange(callbacks_, {});
  has_callbacks_ = false;
  lock.unlock();
  for (const std::function<void()>& callback : due) callback();
}

void Engine::cancel_all(const Error& cause) noexcept {
  {
    const std::lock_guard helping(helper_lock_);
    for_each_listed([&](TaskQueue& queue) { queue.cancel(cause); });
  }
  run_callbacks();
}

void Engine::pause(Backoff& backoff) {
  if (backoff.may_do_other_work()) {
    // Another thread may have failed the context.
    check_running();
    run_while_waiting();
  }
  backoff.pause();
}

void Engine::run_while_waiting() {
  try {
    if (options_.while_waiting && !stopped_) options_.while_waiting();
  } catch (...) {
    // The caller will assume that the work it waited for has ended, and may free its buffers.
    cancel_all(current_error());
    mark_failure_thrown();
    throw;
  }
}

void Engine::park() noexcept {
  parked_ = true;
  // Waits for a poll that the progress thread has already begun.
  const std::lock_guard helping(helper_lock_);
}

void Engine::resume_progress_thread() noexcept {
  if (std::uncaught_exceptions() > 0) return;
  parked_ = false;
  wake_progress_thread();
}

void Engine::wake_progress_thread() noexcept {
  if (!thread_sleeps_ || !thread_sleeps_.exchange(false)) return;
  // The progress thread sets thread_sleeps_ under this lock, and holds the lock until it waits.
  // Taking the lock here keeps the notification from getting lost in between.
  {
    const std::lock_guard lock(sleep_mutex_);
  }
  wake_.notify_one();
}

void Engine::run_progress_thread() {
  const auto may_run = [this] { return waiters_ == 0 && !parked_ && has_work(); };
  const auto is_woken = [this] { return !thread_sleeps_; };
  Clock::time_point stalled_since = Clock::now();
  while (!stopped_) {
    if (may_run() && advance(Poller::background)) {
      stalled_since = Clock::now();
      continue;
    }
    std::unique_lock lock(sleep_mutex_);
    thread_sleeps_ = true;
    if (stopped_) return;
    if (may_run()) {
      wake_.wait_for(lock, nap_after(Clock::now() - stalled_since), is_woken);
    } else {
      wake_.wait(lock, is_woken);
      stalled_since = Clock::now();
    }
    thread_sleeps_ = false;
  }
}

}  // namespace meshard::detail
