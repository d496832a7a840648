#pragma once

#include "comm/algorithms/inter_node/leader_exchange.hpp"
#include "comm/algorithms/inter_node/pairwise_all_to_all.hpp"
#include "comm/algorithms/inter_node/pipeline.hpp"
#include "comm/algorithms/selection.hpp"

namespace meshard::detail {

/// The collectives of a group that spans nodes. Every call starts with the LeaderExchange, which
/// completes a short call. A long call goes on in the Pipeline, or in PairwiseAllToAll. It runs one
/// call at a time, under the HostBackend's lock.
class InterNodeCollectives {
 public:
  /// `capacity` is the smallest broadcast capacity of any node's channel.
  InterNodeCollectives(Rounds& rounds, IntraNodeCollectives& node, const Members& members,
                       const GroupChannel& channel, std::size_t chunk_bytes, std::size_t capacity,
                       std::shared_ptr<ScratchPool> scratch)
      : rounds_(rounds),
        node_(node),
        scratch_(std::move(scratch)),
        slice_leaders_(members),
        leader_exchange_(rounds, members, slice_leaders_, channel, capacity),
        ring_(channel, {members, slice_leaders_, chunk_bytes}),
        pipeline_(rounds, members, slice_leaders_, ring_),
        all_to_all_(node, members, ring_) {
    // Reserved now, so that calls need not allocate.
    scratch_->reserve(1, ring_.bytes());
  }
  InterNodeCollectives(const InterNodeCollectives&) = delete;
  InterNodeCollectives& operator=(const InterNodeCollectives&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
  ~InterNodeCollectives() {
    if (area_ == nullptr) return;
    // A call was given up. Its scratch memory returns to the pool when MPI is done with it.
    ring_.abandon(std::shared_ptr<ScratchPool::Area>(
        area_, [pool = scratch_](ScratchPool::Area* area) { area->give_back(); }));
  }

  /// Reserves scratch memory for four calls at once: on a model's three streams, and on the
  /// caller's.
  void expect_overlap() { scratch_->reserve(4, ring_.bytes()); }

  [[nodiscard]] std::size_t leader_tree_bytes() const { return leader_exchange_.most_data_bytes(); }

  /// `call` must stay alive until the coroutine ends.
  Coroutine run(const Call& call, Algorithm algorithm, bool into_node_copy) {
    const bool is_short = algorithm == Algorithm::leader_tree;
    // The exchange is also a barrier: after it, no rank still reads the old contents of a node's
    // shared copy.
    co_await leader_exchange_.run(call, /*with_data=*/is_short);
    if (is_short) co_return;
    rounds_.begin(call.signature, call.number);
    area_ = &scratch_->take(ring_.bytes());
    ring_.set_memory(area_->memory());
    if (algorithm == Algorithm::pairwise_all_to_all) {
      co_await all_to_all_.run(call);
    } else {
      co_await pipeline_.run(call, into_node_copy);
    }
    std::exchange(area_, nullptr)->give_back();
    if (into_node_copy) co_await node_.barrier();
  }

 private:
  Rounds& rounds_;
  IntraNodeCollectives& node_;
  std::shared_ptr<ScratchPool> scratch_;
  ScratchPool::Area* area_ = nullptr;  ///< The scratch memory of the running call.
  SliceLeaders slice_leaders_;
  LeaderExchange leader_exchange_;
  StagingRing ring_;
  Pipeline pipeline_;
  PairwiseAllToAll all_to_all_;
};

}  // namespace meshard::detail
