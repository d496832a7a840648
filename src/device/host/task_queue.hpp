#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <utility>

#include "core/spin_lock.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A stream's pending tasks, which run in order. Any thread may use it. Tasks lie in recycled
/// cells, so a queue allocates only when it is longer than ever before.
class TaskQueue {
 public:
  /// `busy_queues` is the engine's counter of queues with pending tasks, which this queue updates.
  explicit TaskQueue(std::atomic<int>& busy_queues) : busy_queues_(busy_queues) {}
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue() = default;

  void reserve(std::size_t tasks);

  /// Polls the first task once, unless another thread is doing so, and says whether anything
  /// changed. A task's error fails the queue.
  bool advance(Poller poller);

  /// Drops all pending tasks, which fails the queue. Says whether there were any.
  bool cancel(const Error& cause) noexcept;

  /// A mark for the end of all tasks pushed so far.
  [[nodiscard]] std::uint64_t mark() const { return pushed_.load(std::memory_order_relaxed); }

  /// Throws the queue's error if the mark will never be reached.
  [[nodiscard]] bool reached(std::uint64_t mark) const;

  void throw_if_failed() const;

 private:
  friend class Engine;

  static constexpr std::size_t kCellBytes = 640;

  struct Cell {
    alignas(std::max_align_t) std::array<std::byte, kCellBytes> storage{};
    Task* task = nullptr;
  };

  /// Returns true if the engine must now add the queue to its list.
  template <class T>
  [[nodiscard]] bool push(T& task) {
    static_assert(sizeof(T) <= kCellBytes && alignof(T) <= alignof(std::max_align_t));
    const std::lock_guard lock(cells_lock_);
    if (error_) throw Error(*error_);
    if (spare_.empty()) spare_.emplace_back();
    spare_.front().task = new (spare_.front().storage.data()) T(std::move(task));
    if (pending_.empty()) ++busy_queues_;
    pending_.splice(pending_.end(), spare_, spare_.begin());
    pushed_.store(mark() + 1, std::memory_order_relaxed);
    return !std::exchange(is_listed_, true);
  }

  /// If the queue has no tasks, marks it as not listed and returns the list's reference to it.
  std::shared_ptr<TaskQueue> unlist_if_idle();

  Task* front();
  void pop(Task& task) noexcept;
  bool cancel_while_polling(const Error& cause) noexcept;

  std::atomic<int>& busy_queues_;
  /// Held while a task runs. `push` does not take it, and so never waits for a task's long copy.
  SpinLock poll_lock_;
  SpinLock cells_lock_;  ///< Guards the two lists, `error_` and `is_listed_`.
  std::list<Cell> pending_;
  std::list<Cell> spare_;
  std::optional<Error> error_;
  std::atomic<std::uint64_t> pushed_ = 0;
  // Storing these two releases what the tasks wrote to the thread that sees the new value.
  std::atomic<std::uint64_t> finished_ = 0;
  std::atomic<bool> has_failed_ = false;

  // For the engine's intrusive list of queues. listed_self_ keeps a listed queue alive.
  bool is_listed_ = false;
  std::shared_ptr<TaskQueue> listed_self_;
  TaskQueue* next_listed_ = nullptr;
  std::atomic<int> waiters_ = 0;  ///< Threads that wait for this queue, and so poll it themselves.
};

}  // namespace meshard::detail
