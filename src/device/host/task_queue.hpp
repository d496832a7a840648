#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <new>
#include <optional>
#include <utility>

#include "device/host/task.hpp"

namespace meshard::detail {

/// A stream's pending tasks and how far it has come. Guarded by the engine's lock.
/// Tasks lie in recycled cells, so a queue allocates only when it is longer than ever before.
class TaskQueue {
 public:
  TaskQueue() = default;
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue();

  template <class T>
  void push(T task) {
    static_assert(sizeof(T) <= kCellBytes && alignof(T) <= alignof(std::max_align_t));
    throw_if_failed();
    if (spare_.empty()) spare_.emplace_back();
    spare_.front().task = new (spare_.front().storage.data()) T(std::move(task));
    pending_.splice(pending_.end(), spare_, spare_.begin());
    ++pushed_;
  }

  void reserve(std::size_t tasks);

  /// Polls the first task once, and says whether anything changed. A task's error fails the queue.
  bool advance(Poller poller);

  /// Drops all pending tasks. Does nothing if there are none.
  void cancel(const Error& cause) noexcept;

  [[nodiscard]] bool idle() const { return pending_.empty(); }

  /// A mark for the end of all tasks pushed so far.
  [[nodiscard]] std::uint64_t mark() const { return pushed_; }

  /// Throws the queue's error if the mark will never be reached.
  [[nodiscard]] bool reached(std::uint64_t mark) const;

  [[nodiscard]] bool has_failed() const { return error_.has_value(); }
  void throw_if_failed() const;

 private:
  static constexpr std::size_t kCellBytes = 448;

  struct Cell {
    alignas(std::max_align_t) std::array<std::byte, kCellBytes> storage{};
    Task* task = nullptr;
  };

  void pop() noexcept;

  std::list<Cell> pending_;
  std::list<Cell> spare_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<Error> error_;
};

}  // namespace meshard::detail
