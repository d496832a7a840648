#pragma once

#include "comm/algorithms/inter_node/staging_ring.hpp"
#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

namespace meshard::detail {

/// A long or uneven all_to_all across nodes. Each byte has one receiver, so it goes straight there,
/// without a leader. At distance d, member r sends to r + d and receives from r - d. A batch covers
/// a range of distances, and one piece of the slice for each. All members go through the batches in
/// the same order, with a few in flight at a time.
///
/// Using it needs the HostBackend's lock.
class PairwiseAllToAll {
 public:
  PairwiseAllToAll(IntraNodeCollectives& node, const Members& members, StagingRing& ring)
      : node_(node), members_(members), ring_(ring) {}

  /// The LeaderExchange must have compared the call first.
  Coroutine run(const Call& call);

 private:
  struct Plan;

  struct Batch {
    int distance = 1;        ///< The first of its distances.
    std::size_t offset = 0;  ///< Of the piece in each slice, in elements.
  };

  /// Calls body(row, to, from) for each of the batch's distances. `row` is a byte offset in the
  /// slot. A peer on this node is given as kNobody.
  template <class Body>
  void for_each_pair(Batch batch, const Body& body) const;

  [[nodiscard]] Batch after(const Plan& plan, Batch batch) const;
  void start(const Plan& plan, Batch batch, std::size_t number) const;
  void finish(const Plan& plan, Batch batch, const StagingRing::Slot& slot) const;

  IntraNodeCollectives& node_;
  const Members& members_;
  StagingRing& ring_;
};

}  // namespace meshard::detail
