#pragma once

#include <vector>

#include "fsdp/gather_schedule.hpp"
#include "fsdp/side_stream.hpp"

namespace meshard::detail {

/// Runs the gathers that the schedule asks for, and makes compute wait for them.
class Gatherer {
 public:
  /// Collective.
  explicit Gatherer(Shards& shards);

  /// Both leave no pass or hold open if they throw.
  void begin_pass(int unit, bool backward);
  void hold(int unit);

  /// Forgets all copies. Compute may then write to the shards.
  void expire();

  /// Of a unit that is in use.
  [[nodiscard]] View value(int param);

  [[nodiscard]] std::size_t memory() const;

  GatherSchedule schedule;

 private:
  void start(std::span<const int> units);
  [[nodiscard]] View flat(int bucket) const;

  Shards& shards_;
  std::vector<Slot> slots_;
  SideStream stream_;  ///< Last, so that its work ends before the slots do.
};

}  // namespace meshard::detail
