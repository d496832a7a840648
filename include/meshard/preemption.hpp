#pragma once

#include <memory>

#include "meshard/group.hpp"

namespace meshard {

namespace detail {
struct PreemptionState;
}  // namespace detail

/// Lets a job save before a scheduler ends it. While one of these lives, SIGTERM and SIGUSR1 are
/// only noted: they neither end the process, nor reach a handler that was set before.
class MESHARD_API Preemption {
 public:
  /// Local. `group` holds the ranks that stop together.
  explicit Preemption(Group group);

  /// Collective and blocking; call it once a step. It becomes true in the same call on all ranks,
  /// once any of them has had a signal or has called request_stop, and then stays true.
  [[nodiscard]] bool should_stop(Caller caller = Caller::current());

  /// Local, from any thread. For a reason of your own, such as a time limit.
  void request_stop();

  /// After should_stop was true: SIGTERM or SIGUSR1, or 0 for request_stop. The same on all ranks.
  [[nodiscard]] int signal() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::PreemptionState> state_;
};

}  // namespace meshard
