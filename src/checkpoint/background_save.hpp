#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>

#include "checkpoint/files/draft.hpp"
#include "comm/group_state.hpp"

namespace meshard::detail {

/// Collective, once this rank has synced its blocks and has their checksums.
void commit_together(const Group& group, Draft& draft, std::vector<std::uint64_t> checksums);

/// The part of an asynchronous save that follows its snapshot. Each rank's thread writes its blocks
/// and leaves a receipt, and rank 0's commits when all are there. The ranks meet only in `finish`.
class BackgroundSave final : public Errand {
 public:
  struct Job {
    std::string path;
    std::shared_ptr<Draft> draft;
    std::vector<Block> blocks;             ///< This rank's.
    std::shared_ptr<Allocation> snapshot;  ///< Their bytes, one after the other.
    std::vector<int> writers;
  };

  BackgroundSave(GroupState& group, Job job);

  void finish() override;
  void abandon() noexcept override;

  /// Collective, unless it has finished or was abandoned.
  void wait();

 private:
  /// What the thread shares, and keeps if it is left behind on a disk that hangs.
  struct Work {
    void run();
    void commit_by_receipts();

    Job job;
    int rank = 0;
    std::vector<std::uint64_t> checksums;
    bool committed = false;
    // Signals that publish no data: the results are read after the thread has ended. They change
    // once a block, so they keep the default ordering.
    std::atomic<std::size_t> written = 0;
    std::atomic<bool> awaited = false;
    std::atomic<bool> abandoned = false;
  };

  void end_together();

  GroupState& group_;
  std::shared_ptr<Work> work_;  ///< Null once it is over.
  std::future<void> done_;
  std::optional<Error> failure_;
};

}  // namespace meshard::detail
