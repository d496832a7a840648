// How a context ends: together, after a failure, or during an unwinding.

#include <cstdlib>
#include <mutex>

#include "comm/api/runtime.hpp"
#include "comm/bootstrap/communicators.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/exit_status.hpp"

namespace meshard::detail {
namespace {

// After a failure, ranks may never come, so the end waits only this long for them.
constexpr Seconds kLongestWaitAfterFailure{2.0};

/// MPI may still write to the buffers of requests that never finished, so their owner stays.
void keep_for_ever(std::shared_ptr<Runtime> runtime) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<Runtime>>();
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(runtime));
}

}  // namespace

void Runtime::retire(std::shared_ptr<void> owner) {
  const std::lock_guard lock(retired_mutex_);
  if (!ended_) retired_.push_back(std::move(owner));
}

bool Runtime::may_wait_in_vain() {
  if (ended_) return false;
  {
    const Engine::ProgressGuard guard(engine());
    if (engine().idle()) return false;
  }
  const std::lock_guard lock(groups_mutex_);
  return failure() != nullptr;
}

void Runtime::release_retired() {
  if (may_wait_in_vain()) return;
  const std::lock_guard lock(retired_mutex_);
  retired_.clear();
}

const Error* Runtime::failure() const {
  for (const auto& [key, group] : groups_) {
    if (const Error* cause = group.failure()) return cause;
  }
  if (ending_failure_) return &*ending_failure_;
  return group_making_failure_ ? &*group_making_failure_ : nullptr;
}

void Runtime::drain() {
  {
    Deadline timer(kLongestWaitAfterFailure);
    Engine::ProgressGuard guard(engine());
    guard.wait([&] {
      const bool gives_up = failure() != nullptr && timer.expired();
      return engine().idle() || gives_up ? Progress::done : Progress::blocked;
    });
  }
  if (gpu_ && failure() == nullptr) gpu_->drain();
}

void Runtime::finish_or_throw() {
  if (ended_) return;
  drain();
  if (failure() == nullptr) finish();
  if (const Error* cause = failure()) {
    failure_was_thrown_ = true;
    throw Error(*cause);
  }
}

void Runtime::keep_failure_of(const std::function<void()>& last_step) {
  try {
    last_step();
  } catch (...) {
    if (!ending_failure_) ending_failure_ = current_error();
  }
}

void Runtime::finish() {
  if (std::exchange(came_to_the_end_, true)) return;
  keep_failure_of([this] {
    drain();
    finish_with_all();
  });
  none_failed_ = none_failed_ && all_finished_;
  if (none_failed_) keep_failure_of([this] { device().throw_deferred_error(); });
  if (all_finished_) return;
  // Or a rank that comes later would wait for this one until its deadline.
  keep_failure_of([this] {
    watchdog_.announce_refusal(bootstrap_->waiter().scope(), Refusals::Reach::everything,
                               first_line(failure()->what()));
  });
}

void Runtime::finish_with_all() {
  const Waiter& all = bootstrap_->waiter();
  guard(parent_, failure() != nullptr ? all.impatient(kLongestWaitAfterFailure) : all,
        kEndingTheContext);
  none_failed_ = bootstrap_->all(kEndingTheContext, failure() == nullptr);
  if (none_failed_) {
    // All ranks go through their groups in the order of the keys.
    for (auto& entry : groups_) keep_failure_of([&] { entry.second.finish_pending_operation(); });
    for (auto& [key, group] : groups_) group.compare_calls();
  }
  if (timeline_) keep_failure_of([this] { timeline_->finish(); });
  if (none_failed_) {
    // A letter left in a communicator that is freed could reach the next one with its id.
    Waiter::Step(all, kEndingTheContext).wait_until([&] { return watchdog_.hush(); });
    none_failed_ = bootstrap_->all(kEndingTheContext, failure() == nullptr);
    if (none_failed_)
      Waiter::Step(all, kEndingTheContext).wait_until([&] { return watchdog_.is_idle(); });
  }
  all_finished_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): a runtime always lies in a shared_ptr.
bool Runtime::end(bool communicate) noexcept {
  if (ended_) return all_finished_;
  if (communicate) {
    // The end's own waits throw to no one.
    const bool was_received = engine().failure_was_thrown() || group_making_failure_;
    finish();
    if (const Error* cause = failure(); cause != nullptr && !failure_was_thrown_) {
      log_.write(LogLevel::error, "the context ends after an error: {}", first_line(cause->what()));
      if (!was_received) fail_process_at_exit();
    }
  }
  ended_ = true;
  for (auto& [key, group] : groups_) group.close(Device::cuda, none_failed_);
  if (gpu_) gpu_->close(none_failed_);
  engine().stop();
  // This can take long, so it comes once nothing touches buffers that unwinding may have freed.
  for (auto& [key, group] : groups_) group.finish_pending_operation_alone();
  release_retired();
  watchdog_.close();
  try {
    if (timeline_) timeline_->finish_alone();
  } catch (const std::exception& error) {
    log_.write(LogLevel::error, "the trace is lost: {}", error.what());
  }
  for (auto& [key, group] : groups_) group.close(Device::host, none_failed_);
  // After a failure on any rank, no rank frees anything now: a peer may not come to free a window,
  // and a later communicator could get the id, and so the stray messages, of a freed one.
  windows_.close(/*free=*/none_failed_);
  if (int key = finalize_key_; key != MPI_KEYVAL_INVALID) {
    MPI_Comm_delete_attr(MPI_COMM_SELF, key);
    MPI_Comm_free_keyval(&key);
  }
  if (none_failed_) {
    for (MPI_Comm& comm : communicators_) MPI_Comm_free(&comm);
  } else {
    keep_for_ever(shared_from_this());
  }
  return all_finished_;
}

void Runtime::close() noexcept {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_birth_;
  // MPI_Finalize would wait without end for a rank that did not come. If this process exits
  // without it, mpirun ends the job.
  if (end(/*communicate=*/!unwinding) && owns_mpi_ && !mpi_ended()) MPI_Finalize();
}

void Runtime::abort(const std::exception& error) {
  if (ended_) {
    print_error(error.what());
    std::exit(EXIT_FAILURE);
  }
  end(/*communicate=*/false);
  watchdog_.abort(error);
}

}  // namespace meshard::detail
