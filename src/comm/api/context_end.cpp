// How a context ends: together, after a failure, or during unwinding.

#include <cstdlib>
#include <mutex>

#include "comm/api/context_state.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/exit_status.hpp"

namespace meshard::detail {
namespace {

// After a failure, ranks may never come, so the end waits only this long for them.
constexpr Seconds kLongestWaitAfterFailure{2.0};

/// NCCL's abort may never end, and the context's monitor must then be there to end the process.
void keep_while_aborting(std::shared_ptr<ContextState> context) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<ContextState>>();
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(context));
  std::erase_if(*kept, [](const std::shared_ptr<ContextState>& each) {
    return !each->rank().gpu()->is_aborting();
  });
}

}  // namespace

std::optional<Error> ContextState::failure() const {
  std::optional<Error> cause = rank_.failure();
  return cause ? cause : ending_.failure;
}

void ContextState::keep_failure_of(const std::function<void()>& step) {
  try {
    step();
  } catch (...) {
    if (!ending_.failure) ending_.failure = current_error();
  }
}

void ContextState::drain() {
  if (GpuRequests* requests = rank_.gpu_requests()) requests->launch_held();
  Engine& engine = rank_.engine();
  Deadline after_failure(kLongestWaitAfterFailure);
  engine.wait([&] {
    return engine.idle() || (failure() && after_failure.expired()) ? Progress::done
                                                                   : Progress::blocked;
  });
  if (!failure()) rank_.drain_gpu();
}

void ContextState::finish_or_throw() {
  if (rank_.has_ended()) return;
  drain();
  if (!failure()) finish();
  if (const std::optional<Error> cause = failure()) {
    ending_.failure_was_thrown = true;
    throw Error(*cause);
  }
}

void ContextState::finish() {
  if (std::exchange(ending_.has_begun, true)) return;
  keep_failure_of([this] {
    drain();
    finish_with_all();
  });
  ending_.none_failed = ending_.none_failed && ending_.all_ranks_came;
  if (ending_.none_failed) keep_failure_of([this] { rank_.device().throw_deferred_error(); });
  // Otherwise a rank that comes later would wait for this one until its deadline.
  if (const std::optional<Error> cause = failure(); cause && !ending_.all_ranks_came)
    announce(Refusals::Reach::everything, cause->what());
}

void ContextState::finish_with_all() {
  Bootstrap& everyone = everyone_->bootstrap;
  if (failure()) everyone_->waits.shorten(kLongestWaitAfterFailure);
  everyone.guard(kEndingTheContext);
  everyone_->waits.shorten(std::nullopt);
  bool none_failed = everyone.all(kEndingTheContext, !failure());
  if (none_failed) {
    // Oldest first, which is one order on all ranks.
    for (const std::shared_ptr<GroupState>& group : groups_->live_groups(/*cached=*/true)) {
      keep_failure_of([&] { group->finish_pending_operation(); });
    }
    rank_.ledger().compare_calls(everyone);
  }
  if (timeline_) keep_failure_of([this] { timeline_->finish(); });
  if (none_failed) none_failed = everyone.all(kEndingTheContext, !failure());
  ending_.none_failed = none_failed;
  ending_.all_ranks_came = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::finish_and_report() noexcept {
  if (rank_.has_ended()) return;
  // Read first, because the end's own waits throw to no one.
  const bool was_received = rank_.engine().failure_was_thrown();
  finish();
  if (const std::optional<Error> cause = failure(); cause && !ending_.failure_was_thrown) {
    rank_.log().write(LogLevel::error, "the context ends after an error: {}",
                      first_line(cause->what()));
    if (!was_received) fail_process_at_exit();
  }
}

void ContextState::announce(Refusals::Reach reach, std::string_view cause) {
  keep_failure_of([&] {
    rank_.watchdog().announce_refusal(everyone_->waits.scope(), reach, first_line(cause));
  });
}

void ContextState::fail_alone(const std::exception& error) {
  if (rank_.has_ended()) return;
  const auto* ours = dynamic_cast<const Error*>(&error);
  own_failure_ = ours != nullptr ? *ours : Error(ErrorCode::cancelled, error.what());
  rank_.engine().park();
  announce(Refusals::Reach::context, error.what());
  keep_failure_of([this] { rank_.watchdog().flush_notices(); });
  stop();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::stop() noexcept {
  if (!rank_.stop(/*together=*/ending_.none_failed)) return;
  // This can take long, so it comes once nothing touches buffers that unwinding may have freed.
  if (groups_) {
    for (const std::shared_ptr<GroupState>& group : groups_->live_groups(/*cached=*/true))
      group->finish_pending_operation_alone();
  }
  rank_.release_retired();
  rank_.watchdog().close();
  try {
    if (timeline_) timeline_->finish_alone();
  } catch (const std::exception& error) {
    rank_.log().write(LogLevel::error, "the trace is lost: {}", error.what());
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::release() noexcept {
  if (std::exchange(ending_.is_released, true)) return;
  forget_finalize();
  // The progress thread cannot have joined itself if it was the one to fail the context.
  rank_.engine().stop();
  if (groups_) groups_->disconnect_all();
  if (endpoint_) endpoint_->release(ending_.all_ranks_came);
  if (rank_.gpu() != nullptr) keep_while_aborting(shared_from_this());
}

void ContextState::forget_finalize() noexcept {
  int key = std::exchange(finalize_key_, MPI_KEYVAL_INVALID);
  if (key == MPI_KEYVAL_INVALID) return;
  MPI_Comm_delete_attr(MPI_COMM_SELF, key);
  MPI_Comm_free_keyval(&key);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::close() noexcept {
  if (std::uncaught_exceptions() <= exceptions_at_birth_) {
    finish_and_report();
  } else if (!rank_.has_ended() && !ending_.has_begun) {
    rank_.engine().park();
    // C++ does not show a destructor the exception that is unwinding it.
    const std::optional<Error> cause = failure();
    announce(
        Refusals::Reach::everything,
        cause ? cause->what()
              : "an exception was thrown; catch it and call Context::fail to pass its message on");
  }
  stop();
  release();
  // MPI_Finalize would wait without end for a rank that did not come. If this process exits without
  // it, mpirun ends the job.
  if (ending_.all_ranks_came && owns_mpi_ && !mpi_ended()) MPI_Finalize();
}

void ContextState::abort(const std::exception& error) {
  if (ending_.is_released) {
    print_error(error.what());
    std::exit(EXIT_FAILURE);
  }
  // Nothing is freed, since other threads may still compute on the context's buffers.
  stop();
  forget_finalize();
  rank_.watchdog().abort(error);
}

}  // namespace meshard::detail
