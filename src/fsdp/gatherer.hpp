#pragma once

#include <vector>

#include "fsdp/side_stream.hpp"

namespace meshard::detail {

/// Keeps the units that passes need gathered. Every choice follows from the order of the calls
/// alone, never from what has finished, so the ranks that share a slot always agree on its use.
class Gatherer {
 public:
  /// Collective.
  explicit Gatherer(Shards& shards);

  /// Makes compute wait for what the unit's pass needs, and prefetches in `direction`: 1 or -1.
  void prepare(int unit, int direction);

  /// The flat buffer of a unit that is prepared.
  [[nodiscard]] ConstView gathered(int unit) const;

  /// Forgets all copies. Compute may then write to the shards.
  void expire();

 private:
  static constexpr int kNone = -1;

  void gather(int unit);
  [[nodiscard]] int next_ring_slot();

  Shards& shards_;
  std::vector<Slot> slots_;
  std::vector<int> unit_in_;  ///< By slot.
  std::vector<int> slot_of_;  ///< By unit.
  std::vector<int> wanted_;   ///< The units of this pass, then those to prefetch.
  int ring_cursor_ = 0;
  SideStream stream_;  ///< Last, so that its work ends before the slots do.
};

}  // namespace meshard::detail
