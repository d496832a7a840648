#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/deadline.hpp"
#include "device/host/backoff.hpp"
#include "device/host/task_queue.hpp"

namespace meshard::detail {

/// Advances all host streams of a context: from the application's threads while they wait in the
/// library, and from a progress thread while none does. One lock guards all queues and tasks.
class Engine {
 public:
  struct Options {
    bool progress_thread = false;
    bool may_spin = false;
    /// Called from waits that outlast their spin, and at most once a millisecond from the
    /// application's own polls. If it throws, all pending work is dropped.
    std::function<void()> while_waiting{};
  };

  /// An application thread's stay in the engine. It holds the lock, and the progress thread
  /// stands aside until the last visit ends. If an exception ends it, that thread rests until the
  /// next visit, because unwinding may free the buffers of pending work before their stream.
  class ProgressGuard {
   public:
    explicit ProgressGuard(Engine& engine);
    ProgressGuard(const ProgressGuard&) = delete;
    ProgressGuard& operator=(const ProgressGuard&) = delete;
    ~ProgressGuard();

    /// Polls until `poll` returns Progress::done, and advances all streams in between.
    template <class Poll>
    void wait(const Poll& poll) try {
      Progress progress = poll();
      if (progress == Progress::done) return;
      const Clock::time_point start = Clock::now();
      Backoff backoff(engine_.options_.may_spin);
      for (; progress != Progress::done; progress = poll()) {
        if (engine_.advance(Poller::caller) || progress == Progress::advanced) {
          backoff.reset();
        } else {
          pause(backoff);
        }
      }
      engine_.time_waited_ += Clock::now() - start;
    } catch (...) {
      engine_.note_failure_thrown();
      throw;
    }

    /// Advances all streams without waiting, for an application that polls in a loop of its own.
    void advance_once();

   private:
    void pause(Backoff& backoff);
    void run_while_waiting();

    Engine& engine_;
    std::unique_lock<std::mutex> lock_;
  };

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { stop(); }

  /// Drops pending work, ends the progress thread, and refuses new work from now on.
  void stop() noexcept;

  /// Whether a call has thrown the application an error that leaves the ranks out of step. The
  /// context's end treats any other failure as one that no one has received.
  [[nodiscard]] bool failure_was_thrown() const { return failure_was_thrown_; }
  void note_failure_thrown() { failure_was_thrown_ = true; }

  /// For a destructor's wait, whose error does not reach the application.
  template <class Wait>
  void swallow_failure_of(const Wait& wait) noexcept {
    const bool before = failure_was_thrown_;
    try {
      wait();
    } catch (...) {
      failure_was_thrown_ = before;
    }
  }

  // The rest needs a Visit.

  void configure(Options options) { options_ = std::move(options); }
  void attach(TaskQueue& queue);
  void detach(TaskQueue& queue);
  void check_running() const;

  /// Polls each stream once, and says whether anything changed.
  bool advance(Poller poller);

  [[nodiscard]] bool idle() const;
  [[nodiscard]] Seconds time_waited() const { return time_waited_; }

 private:
  void cancel_all(const Error& cause) noexcept;
  void serve();

  Options options_;
  std::mutex mutex_;
  std::condition_variable wake_;
  int guards_ = 0;
  std::atomic<int> contenders_ = 0;  ///< Threads that wait for the lock to begin a visit.
  std::vector<TaskQueue*> queues_;
  Clock::duration time_waited_{};
  Clock::time_point next_check_;  ///< When `advance_once` may next call `while_waiting`.
  std::atomic<bool> failure_was_thrown_ = false;
  bool held_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace meshard::detail
