#include "comm/diagnostics/setup_wait.hpp"

#include <algorithm>

namespace meshard::detail {

Error SetupWaits::report(const Error& error) const {
  engine_.mark_failure_thrown();
  return watchdog_.with_record(error);
}

SetupWaits::Step::Step(const SetupWaits& waits, std::string_view what, int peer)
    : waits_(waits), record_(waits.watchdog_.recorder().add_setup(*waits.scope_, what, peer)) {}

SetupWaits::Step::~Step() {
  FlightRecorder& recorder = waits_.watchdog_.recorder();
  std::uncaught_exceptions() > exceptions_at_birth_ ? recorder.give_up(record_)
                                                    : recorder.finish(record_, {});
}

void SetupWaits::Step::wait_until(const std::function<bool()>& done) const {
  const Operation& operation = record_.operation;
  Watchdog& watchdog = waits_.watchdog_;
  const Seconds timeout = waits_.scope_->timeout;
  Deadline deadline(std::min(timeout, waits_.short_limit_.value_or(timeout)));
  waits_.engine_.wait([&] {
    if (done()) return Progress::done;
    if (!deadline.expired()) {
      watchdog.check_refusals(operation, deadline.waited(), /*may_call_mpi=*/true);
      return Progress::blocked;
    }
    if (!waits_.short_limit_) {
      throw watchdog.explain({ErrorCode::timeout, describe(operation, /*with_peers=*/false)},
                             operation, deadline.limit());
    }
    fail(ErrorCode::timeout, "{}: not all ranks arrived within {} s", describe(operation),
         deadline.limit().count());
  });
}

}  // namespace meshard::detail
