#include "checkpoint/background_writer.hpp"

#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "core/exit_status.hpp"
#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr std::chrono::milliseconds kBetweenReceipts{20};

/// The writers of this process, for the ways of ending it that run no destructor of a context.
class RunningWriters {
 public:
  /// Never destroyed, since it is needed while the process exits.
  static RunningWriters& of_process() {
    static auto* const writers = new RunningWriters();
    return *writers;
  }

  void add(const std::shared_ptr<BackgroundWriter>& writer) {
    const std::lock_guard lock(mutex_);
    std::erase_if(writers_, [](const auto& each) { return each.expired(); });
    writers_.push_back(writer);
  }

 private:
  RunningWriters() : previous_handler_(std::set_terminate(on_terminate)) {
    std::atexit([] { of_process().wait_for_all(); });
  }

  static void on_terminate() {
    of_process().wait_for_all();
    of_process().previous_handler_();
  }

  void wait_for_all() {
    // The child of a fork has none of the threads.
    if (getpid() != process_) return;
    const std::lock_guard lock(mutex_);
    for (const std::weak_ptr<BackgroundWriter>& each : std::exchange(writers_, {})) {
      const std::shared_ptr writer = each.lock();
      const std::string failure = writer ? writer->wait_for_commit() : "";
      if (failure.empty()) continue;
      writer->job().log.write(LogLevel::error, "the save to {} is lost: {}", writer->job().path,
                              failure);
      fail_process_at_exit();
    }
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<BackgroundWriter>> writers_;
  pid_t process_ = getpid();
  std::terminate_handler previous_handler_;
};

}  // namespace

BackgroundWriter::BackgroundWriter(Job job)
    : job_(std::move(job)), results_(job_.draft->plan.result_count()) {}

std::shared_ptr<BackgroundWriter> BackgroundWriter::start(Job job) {
  auto writer = std::make_shared<BackgroundWriter>(std::move(job));
  const auto promise = std::make_shared<std::promise<void>>();
  writer->done_ = promise->get_future();
  const auto body = [writer, promise] {
    std::exception_ptr failure;
    try {
      writer->run();
    } catch (...) {
      failure = std::current_exception();
      writer->job_.draft->mark_failed();
    }
    // So that the snapshot is free for the next save.
    writer->job_.snapshot.reset();
    failure ? promise->set_exception(failure) : promise->set_value();
  };
  start_quiet_thread("meshard-save", body, "a blocking save needs none").detach();
  RunningWriters::of_process().add(writer);
  return writer;
}

void BackgroundWriter::run() {
  const Draft& draft = *job_.draft;
  BlockWriter writer(draft.staging);
  auto* next = static_cast<std::byte*>(job_.snapshot->view().data());
  for (const Block& block : job_.blocks) {
    if (cancelled_) return;
    const std::span segment(std::exchange(next, next + block.bytes), block.bytes);
    draft.write(writer, block, {&segment, 1}, results_);
    has_advanced_ = true;
  }
  writer.finish();
  has_advanced_ = true;
  if (job_.rank == 0) {
    commit_by_receipts();
  } else if (!job_.blocks.empty()) {
    draft.leave_receipt(job_.rank, results_);
  }
}

// It needs no deadline: whoever waits for this thread has one.
void BackgroundWriter::commit_by_receipts() {
  for (const int writer : job_.writers) {
    while (writer != job_.rank && !job_.draft->read_receipt(writer, results_)) {
      if (commit_is_callers_ || cancelled_ || job_.draft->is_marked_failed()) return;
      std::this_thread::sleep_for(kBetweenReceipts);
    }
  }
  job_.draft->commit(results_);
  committed_ = true;
}

bool BackgroundWriter::has_ended(std::chrono::milliseconds wait, Deadline& deadline) {
  const bool is_ready = done_.wait_for(wait) == std::future_status::ready;
  if (has_advanced_.exchange(false)) deadline.restart();
  return is_ready;
}

std::string BackgroundWriter::wait_for_commit() noexcept try {
  if (cancelled_) return "";
  Deadline deadline(job_.timeout);
  // Thousands of ranks may ask the file system, so they do it ever less often.
  for (std::chrono::milliseconds pause{10}; !deadline.expired();
       pause = std::min(2 * pause, std::chrono::milliseconds(640))) {
    if (job_.rank == 0 && pause.count() == 640) {
      job_.log.write(LogLevel::warn, "the program is ending, and first finishes its save to {}",
                     job_.path);
    }
    if (!has_ended(pause, deadline)) continue;
    rethrow_failure();
    if (committed_ || (job_.rank != 0 && !is_listed(job_.draft->staging))) return "";
    if (job_.rank == 0 || job_.draft->is_marked_failed())
      return "another rank could not write its part";
    std::this_thread::sleep_for(pause);
  }
  return fmt::format("it made no progress for {} s", job_.timeout.count());
} catch (...) {
  return current_error().what();
}

void BackgroundWriter::cancel() noexcept {
  cancelled_ = true;
  if (done_.wait_for(std::chrono::seconds(1)) == std::future_status::ready) job_.draft->discard();
}

}  // namespace meshard::detail
