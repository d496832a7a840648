#pragma once

#include "meshard/error.hpp"

namespace meshard::detail {

enum class Progress { blocked, advanced, done };

/// Which thread is polling. Some work may be advanced only by the application's own threads.
enum class Poller { caller, background };

/// Work on the host. One thread at a time calls it, though not always the same one.
class Task {
 public:
  virtual ~Task() = default;

  /// Does a bounded piece of the work, and never waits. A task that can be blocked by another
  /// rank keeps its own deadline, and throws when that passes.
  virtual Progress poll(Poller poller) = 0;

  /// The task threw or is dropped, and will not be polled again.
  virtual void cancel(const Error& /*cause*/) noexcept {}

 protected:
  Task() = default;
  Task(const Task&) = default;
  Task& operator=(const Task&) = default;
};

}  // namespace meshard::detail
