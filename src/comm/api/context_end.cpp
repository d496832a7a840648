// How a context ends: together, after a failure, or during unwinding.

#include <cstdlib>
#include <mutex>

#include "comm/api/context_state.hpp"
#include "comm/api/request_state.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/diagnosis.hpp"
#include "core/exit_status.hpp"

namespace meshard::detail {
namespace {

// After a failure, some ranks may never arrive, so the context's end waits only this long for them.
constexpr Seconds kLongestWaitAfterFailure{2.0};

/// Keeps the context alive while ncclCommAbort runs. That call may hang, and the context's
/// HangMonitor must then still exist to end the process.
void keep_while_aborting(std::shared_ptr<ContextState> context) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<ContextState>>();
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(context));
  std::erase_if(*kept, [](const std::shared_ptr<ContextState>& each) {
    return !each->rank().gpu()->is_aborting();
  });
}

Error as_error(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr ? *ours : Error(ErrorCode::cancelled, error.what());
}

void refuse_in_callback(std::string_view call) {
  if (!is_in_request_callback()) return;
  fail(ErrorCode::misuse,
       "{} cannot run in a request's callback; let `test` or `wait` throw the error, and call it "
       "there",
       call);
}

}  // namespace

std::optional<Error> ContextState::failure() const {
  const std::optional<Error> cause = rank_.failure();
  return cause ? cause : shutdown_.failure;
}

void ContextState::run_and_record_failure(const std::function<void()>& step) {
  try {
    step();
  } catch (...) {
    if (!shutdown_.failure) shutdown_.failure = current_error();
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
  refuse_in_callback("Context::close");
  if (rank_.has_ended()) return;
  drain();
  if (!failure()) finish();
  if (const std::optional<Error> cause = failure()) {
    shutdown_.failure_was_thrown = true;
    throw Error(*cause);
  }
  if (shutdown_.peer_failure) throw Error(*shutdown_.peer_failure);
}

void ContextState::finish() {
  if (std::exchange(shutdown_.has_begun, true)) return;
  run_and_record_failure([this] {
    drain();
    finish_with_all();
  });
  shutdown_.none_failed = shutdown_.none_failed && shutdown_.all_ranks_arrived;
  if (shutdown_.none_failed)
    run_and_record_failure([this] { rank_.device().throw_deferred_error(); });
  // Without this notice, a rank that arrives later would wait for this rank until its timeout.
  if (const std::optional<Error> cause = failure(); cause && !shutdown_.all_ranks_arrived)
    announce(Refusals::Reach::everything, cause->what());
}

void ContextState::finish_with_all() {
  Bootstrap& everyone = everyone_->bootstrap;
  if (const std::optional<Seconds>& limit = rank_.settings().end_timeout)
    everyone_->waits.scope().timeout = *limit;
  if (failure()) everyone_->waits.shorten(kLongestWaitAfterFailure);
  everyone.guard(kEndingTheContext);
  everyone_->waits.shorten(std::nullopt);
  bool none_failed = vote_that_none_failed();
  if (none_failed) {
    // These calls are collective. Oldest first is the same order on all ranks.
    for (const std::shared_ptr<GroupState>& group : groups_->live_groups(/*cached=*/true)) {
      run_and_record_failure([&] { group->finish_pending_operation(); });
    }
    rank_.ledger().compare_calls(everyone);
  }
  if (timeline_) run_and_record_failure([this] { timeline_->finish(); });
  if (none_failed) none_failed = vote_that_none_failed();
  shutdown_.none_failed = none_failed;
  shutdown_.all_ranks_arrived = true;
}

// A rank whose own calls all succeeded, such as the sender of a message that its receiver has
// refused, may learn of the failure from this vote alone.
bool ContextState::vote_that_none_failed() {
  const Topology& topology = rank_.topology();
  std::string own;
  if (const std::optional<Error> cause = failure()) {
    own = fmt::format("{}{} has failed: {}",
                      describe_with_hosts(RankSet::only(topology.rank), topology),
                      topology.context_suffix(), first_line(cause->what()));
  }
  const std::string first = everyone_->bootstrap.first_text(kEndingTheContext, std::move(own));
  if (first.empty()) return true;
  shutdown_.peer_failure =
      Error(ErrorCode::peer_failed,
            fmt::format("{}: {}: {}", topology.describe_self(), kEndingTheContext, first));
  return false;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::finish_and_report() noexcept {
  if (rank_.has_ended()) return;
  // Read this before `finish`, whose waits set the flag although the application never sees their
  // errors.
  const bool was_received = rank_.engine().failure_was_thrown();
  finish();
  if (const std::optional<Error> cause = failure(); cause && !shutdown_.failure_was_thrown) {
    rank_.log().write(LogLevel::error, "the context ends after an error: {}",
                      first_line(cause->what()));
    if (!was_received) fail_process_at_exit();
  }
}

void ContextState::announce(Refusals::Reach reach, std::string_view cause) {
  run_and_record_failure([&] {
    rank_.watchdog().announce_refusal(everyone_->waits.scope(), reach, first_line(cause));
  });
}

void ContextState::fail_alone(const std::exception& error) {
  refuse_in_callback("Context::fail");
  const std::lock_guard lock(failing_mutex_);
  if (rank_.has_ended()) return;
  own_failure_ = as_error(error);
  rank_.engine().park();
  announce(Refusals::Reach::context, error.what());
  run_and_record_failure([this] { rank_.watchdog().flush_notices(); });
  // Peers that wait for this rank's pending work are shown the error that it is dropped with.
  stop(first_line(error.what()));
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ContextState::stop(std::string_view reason) noexcept {
  if (!rank_.stop(/*together=*/shutdown_.none_failed, context_ended(reason))) return;
  // Finishing a save can take long. So it comes after RankState::stop, when no task can touch
  // buffers that unwinding may have freed.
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
  if (std::exchange(shutdown_.is_released, true)) return;
  forget_finalize();
  if (groups_) groups_->disconnect_all();
  if (endpoint_) endpoint_->release(shutdown_.all_ranks_arrived);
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
  } else if (!rank_.has_ended() && !shutdown_.has_begun) {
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
  // MPI_Finalize would wait forever for a rank that did not arrive. If this process exits without
  // finalizing, mpirun ends the job.
  if (shutdown_.all_ranks_arrived && owns_mpi_ && !mpi_ended()) MPI_Finalize();
}

void ContextState::abort(const std::exception& error) {
  if (is_in_request_callback()) {
    rank_.watchdog().exit_at_once(as_error(error), rank_.services().mpi_from_any_thread);
  }
  if (shutdown_.is_released) {
    print_error(error.what());
    std::exit(EXIT_FAILURE);
  }
  // Nothing is freed, since other threads may still compute on the context's buffers.
  stop();
  forget_finalize();
  rank_.watchdog().abort(error);
}

}  // namespace meshard::detail
