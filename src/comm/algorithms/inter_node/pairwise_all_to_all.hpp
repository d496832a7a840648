#pragma once

#include "comm/algorithms/inter_node/staging_ring.hpp"
#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

namespace meshard::detail {

/// A long or uneven all_to_all across nodes. No byte has two receivers, so each goes straight to
/// its own. A batch is a piece for each of the members at a run of distances from this one. All
/// members go through the batches in one order, with a few on the network at a time.
class PairwiseAllToAll {
 public:
  PairwiseAllToAll(IntraNodeCollectives& node, const Members& members, StagingRing& ring)
      : node_(node), members_(members), ring_(ring) {}

  /// The members have agreed on the call.
  Coroutine run(const Call& call);

 private:
  struct Plan;

  struct Batch {
    int distance = 1;        ///< The first.
    std::size_t offset = 0;  ///< In each slice.
  };

  /// Calls body(row, to, from) for each of the batch's distances, with kNobody for a neighbour.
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
