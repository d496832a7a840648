#include "comm/diagnostics/setup_wait.hpp"

namespace meshard::detail {

Waiter Waiter::impatient(Seconds limit) const {
  Waiter waiter = *this;
  waiter.limit_ = std::min(limit, limit_);
  waiter.explains_ = false;
  return waiter;
}

Waiter::Step::Step(const Waiter& waiter, std::string_view what, int peer)
    : waiter_(waiter),
      record_(waiter.watchdog_->recorder().add_setup(*waiter.scope_, what, peer)) {}

Waiter::Step::~Step() {
  FlightRecorder& recorder = waiter_.watchdog_->recorder();
  std::uncaught_exceptions() > exceptions_at_birth_ ? recorder.give_up(record_)
                                                    : recorder.finish(record_, {});
}

void Waiter::Step::wait(MPI_Request& request) const {
  wait_until([&] { return test(request); });
}

void Waiter::Step::wait_until(const std::function<bool()>& done) const {
  const Operation& operation = record_.operation;
  Watchdog& watchdog = *waiter_.watchdog_;
  Deadline deadline(waiter_.limit_);
  Engine::ProgressGuard guard(*waiter_.engine_);
  guard.wait([&] {
    if (done()) return Progress::done;
    if (!deadline.expired()) {
      watchdog.check_refusals(operation, deadline.waited(), /*may_call_mpi=*/true);
      return Progress::blocked;
    }
    if (waiter_.explains_) {
      throw watchdog.explain({ErrorCode::timeout, describe(operation, /*with_peers=*/false)},
                             operation, deadline.limit());
    }
    fail(ErrorCode::timeout, "{}: not all ranks arrived within {} s", describe(operation),
         deadline.limit().count());
  });
}

}  // namespace meshard::detail
