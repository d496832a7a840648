#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "checkpoint/files/draft.hpp"
#include "core/deadline.hpp"
#include "device/device.hpp"

namespace meshard::detail {

/// One rank's thread of an asynchronous save. It writes its blocks and leaves a receipt, and rank
/// 0's commits when all receipts are there. Nothing here calls MPI. The thread keeps this object
/// alive, also if it is left behind on a disk that hangs.
class BackgroundWriter {
 public:
  struct Job {
    std::string path;
    std::shared_ptr<Draft> draft;
    std::vector<Block> blocks;             ///< This rank's.
    std::shared_ptr<Allocation> snapshot;  ///< Their bytes, one after the other.
    std::vector<int> writers;
    int rank = 0;
    Seconds timeout{};
    Log log{};
  };

  /// Until it has ended, exit() and an exception that nothing catches run `wait_for_commit` first.
  static std::shared_ptr<BackgroundWriter> start(Job job);

  explicit BackgroundWriter(Job job);

  /// Waits that long at most. The deadline restarts whenever another block has been written.
  [[nodiscard]] bool has_ended(std::chrono::milliseconds wait, Deadline& deadline);

  /// For a rank that cannot meet the others. It waits for the commit, and not only for its own
  /// blocks, because its exit ends the job. Returns why there was none, or else nothing. On other
  /// ranks than 0, nothing may also mean that rank 0 has given the save up.
  [[nodiscard]] std::string wait_for_commit() noexcept;

  /// All ranks have met, and will commit together: rank 0 stops waiting for receipts.
  void leave_commit_to_caller() { commit_is_callers_ = true; }
  [[nodiscard]] bool commit_is_callers() const { return commit_is_callers_; }

  /// Stops the thread, and removes what was written unless the thread hangs.
  void cancel() noexcept;

  // Once the thread has ended.
  void rethrow_failure() const { done_.get(); }
  [[nodiscard]] bool has_committed() const { return committed_; }
  [[nodiscard]] const std::vector<std::uint64_t>& results() const { return results_; }

  [[nodiscard]] const Job& job() const { return job_; }

 private:
  void run();
  void commit_by_receipts();

  Job job_;
  std::vector<std::uint64_t> results_;
  std::shared_future<void> done_;
  bool committed_ = false;
  // Signals that publish no data: the results are read after the thread has ended. They change
  // once a block, so they keep the default ordering.
  std::atomic<bool> has_advanced_ = false;
  std::atomic<bool> commit_is_callers_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace meshard::detail
