#pragma once

#include <vector>

#include "fsdp/bucket_gather.hpp"
#include "fsdp/gather_schedule.hpp"

namespace meshard::detail {

/// Runs the gathers that the schedule asks for, and makes compute wait for them.
class Gatherer {
 public:
  /// Collective.
  explicit Gatherer(Shards& shards);

  /// Both leave no pass or hold open if they throw.
  void begin_pass(PassId pass);
  void hold(int unit);

  void look_ahead(PassId pass) { start(schedule.look_ahead(pass)); }

  /// Forgets all copies. The shards' stream may then write to them.
  void expire();

  /// The same before the weights change, which also ends what holds have promised of addresses.
  void invalidate();

  /// If the shards are offloaded, waits until the GPU has read them.
  void wait_for_uploads();

  /// Of a unit that is in use.
  [[nodiscard]] View value(int param);
  [[nodiscard]] View scales(int param);

  void count_memory(FsdpMemory& memory) const;

  GatherSchedule schedule;

 private:
  void start(GatherSchedule::Gathers gathers);
  [[nodiscard]] View flat(int bucket) const;

  Shards& shards_;
  std::vector<Slot> slots_;
  BucketGather gather_;  ///< Last, so that its work ends before the slots do.
};

}  // namespace meshard::detail
