#pragma once

#include <memory>
#include <optional>

#include "checkpoint/background_writer.hpp"
#include "comm/api/communicator.hpp"

namespace meshard::detail {

/// Collective, once this rank has synced its blocks and has their FilePlan results.
void commit_together(const Group& group, Draft& draft, std::vector<std::uint64_t> results);

/// The part of an asynchronous save that follows its snapshot. The ranks meet only in `finish`.
class BackgroundSave final : public PendingOperation {
 public:
  BackgroundSave(Communicator& group, BackgroundWriter::Job job)
      : group_(group.share()), writer_(BackgroundWriter::start(std::move(job))) {}

  void finish() override;
  void finish_alone() noexcept override;

  /// If another rank could not start its thread.
  void cancel() noexcept { std::exchange(writer_, {})->cancel(); }

  /// Collective, unless it has finished.
  void wait();

 private:
  void end_together();

  std::shared_ptr<Communicator> group_;
  std::shared_ptr<BackgroundWriter> writer_;  ///< Null once it is over.
  std::optional<Error> failure_;
};

}  // namespace meshard::detail
