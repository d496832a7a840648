#include "checkpoint/background_save.hpp"

#include <thread>

#include "comm/api/communicator.hpp"
#include "core/access.hpp"
#include "core/exit_status.hpp"

namespace meshard::detail {
namespace {

constexpr std::chrono::milliseconds kLookEvery{20};
constexpr std::string_view kWaiting = "waiting for a save";

}  // namespace

void commit_together(const Group& group, Draft& draft, std::vector<std::uint64_t> results) {
  constexpr std::string_view kCommitting = "committing a checkpoint";
  Bootstrap& setup = Access::state(group).bootstrap();
  // Rank 0 may have some from receipts already.
  results = setup.all_reduce_max(kCommitting, results);
  setup.all_or_none(kCommitting, [&] { draft.commit(results); });
}

void BackgroundSave::end_together() {
  Bootstrap& setup = group_->bootstrap();
  // Until all ranks are here, one of them may be ending on an exception, and waiting for the
  // commit.
  setup.barrier(kWaiting);
  writer_->leave_commit_to_caller();
  Deadline deadline(group_->timeout());
  bool is_done = false;
  for (;;) {
    is_done = writer_->has_ended(kLookEvery, deadline);
    if (setup.all(kWaiting, is_done || deadline.expired())) break;
    if (is_done) std::this_thread::sleep_for(kLookEvery / 10);
  }
  setup.all_or_none(kWaiting, [&] {
    if (!is_done) {
      fail(ErrorCode::timeout, "the file system of rank {} took no data for {} s",
           group_->environment().topology().rank, deadline.limit().count());
    }
    writer_->rethrow_failure();
  });
  if (setup.all(kWaiting, !writer_->has_committed())) {
    commit_together(group_->handle(), *writer_->job().draft, writer_->results());
  }
}

void BackgroundSave::finish() {
  try {
    end_together();
    writer_.reset();
  } catch (...) {
    if (!writer_->commit_is_callers()) {
      // The ranks did not meet. That is the group's failure, which the save can survive.
      finish_alone();
      throw;
    }
    const Error& error = failure_.emplace(prefixed(
        fmt::format("the asynchronous save to {} failed", writer_->job().path), current_error()));
    cancel();
    throw Error(error);
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory for a message.
void BackgroundSave::finish_alone() noexcept {
  const std::string cause = writer_->wait_for_commit();
  const BackgroundWriter::Job& job = writer_->job();
  if (!cause.empty()) {
    failure_.emplace(ErrorCode::io,
                     format_printable("the save to {} is lost: {}", job.path, cause));
    job.log.write(LogLevel::error, "{}", failure_->what());
    fail_process_at_exit();
    writer_->cancel();
  } else if (job.rank != 0) {
    failure_.emplace(ErrorCode::cancelled,
                     "the context failed before its save was waited for; only rank 0 knows whether "
                     "that was committed");
  }
  writer_.reset();
}

void BackgroundSave::wait() {
  if (writer_) group_->finish_pending_operation();
  if (failure_) throw Error(*failure_);
}

}  // namespace meshard::detail
