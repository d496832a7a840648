#include "checkpoint/background_save.hpp"

#include "comm/runtime.hpp"
#include "core/access.hpp"
#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr std::chrono::milliseconds kLookEvery{20};
constexpr std::string_view kWaiting = "waiting for a save";

}  // namespace

void commit_together(const Group& group, Draft& draft, std::vector<std::uint64_t> checksums) {
  // Rank 0 may have some from receipts already.
  group.reduce(checksums, checksums, 0, {.op = Op::max});
  Access::state(group).setup().all_or_none("committing a checkpoint",
                                           [&] { draft.commit(checksums); });
}

void BackgroundSave::Work::run() {
  const Draft& draft = *job.draft;
  BlockWriter writer(draft.staging);
  auto* next = static_cast<std::byte*>(job.snapshot->view().data());
  for (const Block& block : job.blocks) {
    if (abandoned) return;
    const std::span segment(std::exchange(next, next + block.bytes), block.bytes);
    checksums[block.number] =
        writer.write(draft.plan.blocks.names()[block.file], block, {&segment, 1});
    ++written;
  }
  writer.finish();
  if (rank == 0) {
    commit_by_receipts();
  } else if (!job.blocks.empty()) {
    draft.leave_receipt(rank, checksums);
  }
}

// It needs no deadline: a rank that leaves no receipt says why when the save is waited for.
void BackgroundSave::Work::commit_by_receipts() {
  for (const int writer : job.writers) {
    while (writer != rank && !job.draft->read_receipt(writer, checksums)) {
      if (awaited || abandoned) return;
      std::this_thread::sleep_for(kLookEvery);
    }
  }
  job.draft->commit(checksums);
  committed = true;
}

BackgroundSave::BackgroundSave(GroupState& group, Job job)
    : group_(group), work_(std::make_shared<Work>()) {
  work_->rank = group.members().self;
  work_->checksums.resize(job.draft->plan.blocks.count());
  work_->job = std::move(job);
  const auto promise = std::make_shared<std::promise<void>>();
  done_ = promise->get_future();
  start_quiet_thread(
      "meshard-save",
      [work = work_, promise]() mutable {
        std::exception_ptr failure;
        try {
          work->run();
        } catch (...) {
          failure = std::current_exception();
        }
        // So that the snapshot is free for the next save.
        work.reset();
        failure ? promise->set_exception(failure) : promise->set_value();
      },
      "a blocking save needs none")
      .detach();
}

void BackgroundSave::end_together() {
  SetupChannel& setup = group_.setup();
  work_->awaited = true;
  // The deadline is for each block, and not for all of them.
  Deadline deadline(group_.runtime().settings().timeout);
  bool is_done = false;
  for (std::size_t written = 0;;) {
    is_done = done_.wait_for(kLookEvery) == std::future_status::ready;
    if (const std::size_t now = work_->written; std::exchange(written, now) != now)
      deadline.restart();
    if (setup.all(kWaiting, is_done || deadline.expired())) break;
    if (is_done) std::this_thread::sleep_for(kLookEvery / 10);
  }
  setup.all_or_none(kWaiting, [&] {
    if (!is_done) {
      fail(ErrorCode::timeout, "the file system of rank {} took no data for {} s",
           group_.runtime().topology().rank, deadline.limit().count());
    }
    done_.get();
  });
  if (setup.all(kWaiting, !work_->committed)) {
    commit_together(group_.runtime().handle(group_), *work_->job.draft, work_->checksums);
  }
}

void BackgroundSave::finish() {
  try {
    end_together();
    work_.reset();
  } catch (...) {
    const Error& error = failure_.emplace(prefixed(
        fmt::format("the asynchronous save to {} failed", work_->job.path), current_error()));
    abandon();
    throw Error(error);
  }
}

void BackgroundSave::abandon() noexcept {
  const std::shared_ptr work = std::exchange(work_, {});
  if (!work) return;
  work->abandoned = true;
  const bool has_ended =
      !done_.valid() || done_.wait_for(std::chrono::seconds(1)) == std::future_status::ready;
  if (has_ended) work->job.draft->discard();
  if (work->rank == 0 && !failure_ && !(has_ended && work->committed)) {
    group_.runtime().log().write(LogLevel::warn, "the save to {} was abandoned", work->job.path);
  }
  if (failure_) return;
  failure_.emplace(ErrorCode::cancelled, "the context failed before its save was waited for");
}

void BackgroundSave::wait() {
  if (work_) group_.finish_errand();
  if (failure_) throw Error(*failure_);
}

}  // namespace meshard::detail
