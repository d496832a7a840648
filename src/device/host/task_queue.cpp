#include "device/host/task_queue.hpp"

#include "core/fail.hpp"

namespace meshard::detail {

void TaskQueue::reserve(std::size_t tasks) {
  const std::lock_guard lock(cells_lock_);
  while (spare_.size() + pending_.size() < tasks) spare_.emplace_back();
}

bool TaskQueue::advance(Poller poller) {
  const std::unique_lock polling(poll_lock_, std::try_to_lock);
  Task* const task = polling ? front() : nullptr;
  if (task == nullptr) return false;
  try {
    const Progress progress = task->poll(poller);
    if (progress == Progress::done) {
      pop(*task);
      finished_.store(finished_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    }
    return progress != Progress::blocked;
  } catch (...) {
    return cancel_while_polling(current_error());
  }
}

bool TaskQueue::cancel(const Error& cause) noexcept {
  const std::lock_guard polling(poll_lock_);
  return cancel_while_polling(cause);
}

bool TaskQueue::cancel_while_polling(const Error& cause) noexcept {
  {
    const std::lock_guard lock(cells_lock_);
    if (pending_.empty()) return false;
    error_ = cause;
  }
  while (Task* const task = front()) {
    task->cancel(cause);
    pop(*task);
  }
  // Last, because a thread that sees the failure may free the tasks' buffers.
  has_failed_.store(true, std::memory_order_release);
  return true;
}

bool TaskQueue::reached(std::uint64_t mark) const {
  // Read the failure first, so that work which finished before a later task failed counts as
  // reached.
  const bool has_failed = has_failed_.load(std::memory_order_acquire);
  if (finished_.load(std::memory_order_acquire) >= mark) return true;
  if (has_failed) throw_if_failed();
  return false;
}

void TaskQueue::throw_if_failed() const {
  if (has_failed_.load(std::memory_order_acquire) && error_) throw Error(*error_);
}

std::shared_ptr<TaskQueue> TaskQueue::unlist_if_idle() {
  const std::lock_guard lock(cells_lock_);
  if (!pending_.empty()) return nullptr;
  is_listed_ = false;
  return std::move(listed_self_);
}

Task* TaskQueue::front() {
  const std::lock_guard lock(cells_lock_);
  return pending_.empty() ? nullptr : pending_.front().task;
}

void TaskQueue::pop(Task& task) noexcept {
  // Outside the lock, because the task may hold the last reference to its group.
  task.~Task();
  const std::lock_guard lock(cells_lock_);
  spare_.splice(spare_.begin(), pending_, pending_.begin());
  if (pending_.empty()) --busy_queues_;
}

}  // namespace meshard::detail
