#pragma once

#include "meshard/error.hpp"

namespace meshard::detail {

enum class Progress { blocked, advanced, done };

/// Which thread is polling: one of the application's, or the progress thread. Below
/// MPI_THREAD_MULTIPLE, the progress thread must not call MPI.
enum class Poller { caller, background };

/// A unit of work on a host stream. One thread at a time calls its methods, though not always the
/// same thread.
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
