#pragma once

#include <memory>

#include "checkpoint/inventory.hpp"

namespace meshard::detail {

/// Collective. With Replicas::take_first, removes the boxes of all but each mesh's first replica.
void choose_replicas(const Group& group, Inventory& inventory, Replicas replicas);

/// Checks that all ranks that hold an element of an inventory hold the same value, so that a save
/// may take any of them. It compares checksums, and moves no data.
class ReplicaCheck {
 public:
  /// Collective. `replicas` only chooses the error's advice.
  ReplicaCheck(const Group& group, const Inventory& inventory, Replicas replicas);
  ReplicaCheck(const ReplicaCheck&) = delete;
  ReplicaCheck& operator=(const ReplicaCheck&) = delete;
  ~ReplicaCheck();

  /// Local. Hashes about this fraction of all that the rank must hash, so that a save can spread
  /// that work between its writes, while the file system is busy.
  void advance(double fraction);

  /// Collective. Hashes the rest, and throws if two replicas differ.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;  ///< Null if no two ranks overlap.
};

}  // namespace meshard::detail
