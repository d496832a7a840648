#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "device/host/backoff.hpp"
#include "device/host/task_queue.hpp"

namespace meshard::detail {

/// The error of work that was still pending when its context ended.
Error context_ended(std::string_view reason = {});

/// The progress engine. It advances a context's host streams: from the application's threads while
/// they wait in the library, and from a progress thread while none does.
///
/// Any thread may use it. A waiting thread polls its own work, and helps with other queues only if
/// no other thread is helping, so threads on different groups and streams do not block each other.
class Engine {
 public:
  struct Options {
    bool progress_thread = false;
    bool may_spin = false;
    /// Called from waits that outlast their spin, and at most once a millisecond from the
    /// application's own polls. If it throws, all pending work is dropped.
    std::function<void()> while_waiting{};
  };

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { stop(context_ended()); }

  /// Before any other thread uses the engine.
  void configure(Options options) { options_ = std::move(options); }

  /// Drops pending work with the error `cause`, ends the progress thread, and refuses new work from
  /// now on.
  void stop(const Error& cause) noexcept;
  void check_running() const {
    if (stopped_.load(std::memory_order_relaxed)) report_stopped();
  }

  /// Making the first queue starts the progress thread.
  std::shared_ptr<TaskQueue> make_queue();

  /// Moves the task to the end of the queue. If the queue has failed, this throws, and the task
  /// stays with the caller.
  template <class T>
  void submit(const std::shared_ptr<TaskQueue>& queue, T& task) {
    if (queue->push(task)) add_to_list(queue);
    unpark();
    wake_progress_thread();
  }

  /// Calls `poll` until it returns Progress::done, and advances all queues in between.
  template <class Poll>
  void wait(const Poll& poll) try {
    unpark();
    Progress progress = poll();
    if (progress == Progress::done) return;
    const Waiting waiting(*this);
    Backoff backoff(options_.may_spin);
    for (; progress != Progress::done; progress = poll()) {
      if (advance(Poller::caller) || progress == Progress::advanced) {
        backoff.reset();
      } else {
        pause(backoff);
      }
    }
  } catch (...) {
    mark_failure_thrown();
    park();
    throw;
  }

  /// Advances all queues until `queue` has reached `mark`, which comes from TaskQueue::mark.
  void wait_for(TaskQueue& queue, std::uint64_t mark);

  /// Advances all queues without waiting, for an application that polls in a loop of its own.
  void advance_once();

  /// Runs `callback` soon, on a thread that advances the queues, and outside all locks.
  void post(std::function<void()> callback);

  /// Suspends the progress thread until the application's next call into the library. Call this
  /// before throwing to the application: unwinding may free the buffers of pending work before it
  /// destroys their stream.
  void park() noexcept;
  void unpark() noexcept {
    if (parked_.load(std::memory_order_relaxed)) resume_progress_thread();
  }

  /// Whether no queue has a pending task.
  [[nodiscard]] bool idle() const { return busy_queues_ == 0; }
  [[nodiscard]] Seconds time_waited() const { return Clock::duration(ticks_waited_); }

  /// Whether the application has been thrown an error that leaves the ranks out of step. If a
  /// context ends after a failure and this is false, the process exits with 1.
  [[nodiscard]] bool failure_was_thrown() const { return failure_was_thrown_; }
  void mark_failure_thrown() { failure_was_thrown_ = true; }

  /// Runs a destructor's wait and discards its error, which then does not count as thrown to the
  /// application.
  template <class Wait>
  void swallow_failure_of(const Wait& wait) noexcept {
    const bool before = failure_was_thrown_;
    try {
      wait();
    } catch (...) {
      failure_was_thrown_ = before;
    }
  }

 private:
  /// Counts an application thread as waiting. The progress thread sleeps meanwhile, since the two
  /// may share a core.
  class Waiting {
   public:
    explicit Waiting(Engine& engine) : engine_(engine) { ++engine_.waiters_; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Engine& engine_;
    Clock::time_point start_ = Clock::now();
    int exceptions_at_birth_ = std::uncaught_exceptions();
  };

  /// Polls each listed queue once, unless another thread is doing so. Says whether anything
  /// changed.
  bool advance(Poller poller) { return has_work() && advance_listed(poller); }
  [[nodiscard]] bool has_work() const { return listed_queues_ > 0 || has_callbacks_; }
  bool advance_listed(Poller poller);
  void add_to_list(const std::shared_ptr<TaskQueue>& queue);
  template <class Body>
  void for_each_listed(const Body& body);
  void run_callbacks();
  void cancel_all(const Error& cause) noexcept;
  void pause(Backoff& backoff);
  void run_while_waiting();
  void resume_progress_thread() noexcept;
  void wake_progress_thread() noexcept;
  void run_progress_thread();
  [[noreturn]] static void report_stopped();

  Options options_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> parked_ = false;
  std::atomic<bool> failure_was_thrown_ = false;
  std::atomic<int> busy_queues_ = 0;
  std::atomic<int> waiters_ = 0;
  std::atomic<Clock::rep> ticks_waited_ = 0;
  std::atomic<Clock::time_point> next_check_;  ///< When `advance_once` may call `while_waiting`.

  // The list of queues to poll. `submit` pushes a queue onto newly_listed_ without a lock. The
  // holder of helper_lock_ moves it to listed_, and removes it when it is idle.
  std::atomic<int> listed_queues_ = 0;
  std::atomic<TaskQueue*> newly_listed_ = nullptr;
  SpinLock helper_lock_;  ///< Held by the one thread that polls the listed queues.
  TaskQueue* listed_ = nullptr;

  std::mutex callbacks_mutex_;
  std::vector<std::function<void()>> callbacks_;
  std::atomic<bool> has_callbacks_ = false;

  std::once_flag starting_thread_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  std::atomic<bool> thread_sleeps_ = false;
  std::thread thread_;
};

}  // namespace meshard::detail
