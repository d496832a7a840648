#pragma once

#include "comm/host/crossings.hpp"
#include "comm/host/opening.hpp"
#include "comm/host/pipeline.hpp"

namespace meshard::detail {

/// The collectives of a group that spans nodes.
class AcrossNodes {
 public:
  /// `capacity` is the least that a broadcast on any node's wire holds. Needs the engine's lock.
  AcrossNodes(Rounds& rounds, NodeCollectives& node, const Members& members, MPI_Comm comm,
              std::size_t chunk_bytes, std::size_t capacity, ScratchPool& scratch)
      : rounds_(rounds),
        node_(node),
        scratch_(scratch),
        routes_(members),
        opening_(rounds, members, routes_, comm, capacity),
        conveyor_(comm, members, routes_, chunk_bytes),
        pipeline_(rounds, members, routes_, conveyor_),
        crossings_(node, members, conveyor_) {
    // Now, so that calls need not allocate.
    scratch.find(conveyor_.bytes());
  }

  /// For a model's three streams and the caller's, whose calls may overlap. Needs the engine's
  /// lock.
  void expect_overlap() { scratch_.reserve(4, conveyor_.bytes()); }

  /// The call must stay where it is until the routine ends.
  Routine run(const Call& call, bool into_node_copy) {
    const bool is_short = opening_.can_carry(call);
    // It is also the point at which all sharers of a node's copy have let go of the old contents.
    co_await opening_.run(call, /*with_data=*/is_short);
    if (is_short) co_return;
    rounds_.begin(call.signature, call.number);
    ScratchPool::Block& block = scratch_.find(conveyor_.bytes());
    block.in_use = true;
    conveyor_.lay_on(block.memory.get());
    if (call.collective == Collective::all_to_all || call.collective == Collective::all_to_all_v) {
      co_await crossings_.run(call);
    } else {
      co_await pipeline_.run(call, into_node_copy);
    }
    block.in_use = false;
    if (into_node_copy) co_await node_.barrier();
  }

  void close() noexcept {
    opening_.close();
    conveyor_.close();
  }

 private:
  Rounds& rounds_;
  NodeCollectives& node_;
  ScratchPool& scratch_;
  Routes routes_;
  Opening opening_;
  Conveyor conveyor_;
  Pipeline pipeline_;
  Crossings crossings_;
};

}  // namespace meshard::detail
