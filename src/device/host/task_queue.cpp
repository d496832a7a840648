#include "device/host/task_queue.hpp"

#include "core/fail.hpp"

namespace meshard::detail {

TaskQueue::~TaskQueue() {
  while (!idle()) pop();
}

void TaskQueue::reserve(std::size_t tasks) {
  while (spare_.size() + pending_.size() < tasks) spare_.emplace_back();
}

bool TaskQueue::advance(Poller poller) {
  if (idle()) return false;
  try {
    const Progress progress = pending_.front().task->poll(poller);
    if (progress == Progress::done) {
      pop();
      ++finished_;
    }
    return progress != Progress::blocked;
  } catch (...) {
    cancel(current_error());
    return true;
  }
}

void TaskQueue::cancel(const Error& cause) noexcept {
  while (!idle()) {
    error_ = cause;
    pending_.front().task->cancel(cause);
    pop();
  }
}

bool TaskQueue::reached(std::uint64_t mark) const {
  if (finished_ >= mark) return true;
  throw_if_failed();
  return false;
}

void TaskQueue::throw_if_failed() const {
  if (error_) throw Error(*error_);
}

void TaskQueue::pop() noexcept {
  pending_.front().task->~Task();
  spare_.splice(spare_.begin(), pending_, pending_.begin());
}

}  // namespace meshard::detail
