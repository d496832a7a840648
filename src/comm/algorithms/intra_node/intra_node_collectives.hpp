#pragma once

#include <vector>

#include "comm/algorithms/epilogue.hpp"
#include "comm/algorithms/intra_node/chain.hpp"
#include "comm/algorithms/intra_node/peer_buffers.hpp"
#include "comm/algorithms/intra_node/scatters.hpp"
#include "comm/algorithms/selection.hpp"
#include "comm/algorithms/store_policy.hpp"
#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// The long collectives of a group on one node. Each goes through its buffers a chunk at a time,
/// and casts and adds as it reads a chunk. A member passes its data on in one of two ways:
///
///   staged     It copies each chunk into the node channel, one chunk in each round.
///   zero-copy  It exposes its buffer: it posts the location, and its peers read from there.
///
/// Each member chooses for itself, so any mix of buffers works. It runs one call at a time, under
/// the HostBackend's lock.
class IntraNodeCollectives {
 public:
  IntraNodeCollectives(Rounds& rounds, const Members& members, const ZeroCopy& zero_copy,
                       StorePolicy stores, std::size_t chunk_bytes);

  /// `call` must stay alive until the coroutine ends. `into_node_copy` means that the output is one
  /// copy that the ranks of the node share.
  Coroutine run(const Call& call, Algorithm algorithm, bool into_node_copy);

  // For a group that spans nodes.
  [[nodiscard]] Rounds& rounds() const { return rounds_; }
  [[nodiscard]] Chain& chain() { return chain_; }
  [[nodiscard]] Scatters& scatters() { return scatters_; }

 private:
  using Form = MessageHeader::Form;
  using Senders = NodeChannel::Senders;
  using Stores = kernels::host::Stores;

  /// What the round loop needs to know about this rank's part in a call.
  struct RoundPlan {
    RoundPlan(const Call& of_call, Slices of_slices, Stores for_output)
        : call(of_call), slices(of_slices), stores(for_output), input(call.input) {}

    const Call& call;
    Slices slices;
    Stores stores;
    ConstView input;        ///< What the peers get. It is empty on a rank that sends nothing.
    std::size_t chunk = 0;  ///< The elements of a slice that one round stages.
    Location exposed;
    ProtocolTuner::Sample sample;
  };

  /// For an all_gather, gather or broadcast. The slices are the output's.
  struct GatherPlan : RoundPlan {
    using RoundPlan::RoundPlan;
  };

  /// For a reduction in which each rank adds up one slice, or the root the whole.
  struct ReducePlan : RoundPlan {
    using RoundPlan::RoundPlan;
  };

  /// For a scan in which each rank adds up the inputs before its own.
  struct ScanPlan : RoundPlan {
    using RoundPlan::RoundPlan;
  };

  /// The piece of each slice that a round covers, in elements.
  struct Range {
    std::size_t offset = 0;
    std::size_t count = 0;

    [[nodiscard]] std::size_t bytes_in(const Slices& slices, DType dtype) const {
      return std::min(slices.longest() - offset, count) * size_of(dtype);
    }
  };

  [[nodiscard]] int next(int peer) const { return peer + 1 == size_ ? 0 : peer + 1; }
  [[nodiscard]] std::size_t chunk_for(const Call& call, const Slices& slices,
                                      std::size_t pieces) const;

  // round_loop.hpp. Each kind of plan has its own post_chunk, copy_own and read_chunk.
  template <class Plan>
  Coroutine run_rounds(Plan plan);
  template <class Plan>
  Form post_round(const Plan& plan, Range range);
  Awaiter arrival(const Call& call, bool needs_all);
  /// Notes the buffers that this rank will read, and returns the forms that it has waited for.
  Form note_first_round(const Call& call, bool needs_all, Form own);

  // gathers.cpp
  Coroutine gather(const Call& call);
  Coroutine narrow_and_gather(GatherPlan plan);
  Coroutine fill_node_copy(const Call& call);
  Form post_chunk(const GatherPlan& plan, Range range);
  void copy_own(const GatherPlan& plan, Range range) const;
  void read_chunk(const GatherPlan& plan, Range range) const;

  // reductions.cpp
  Coroutine reduce(const Call& call);
  Form post_chunk(const ReducePlan& plan, Range range);
  static void copy_own(const ReducePlan& /*plan*/, Range /*range*/) {}
  void read_chunk(const ReducePlan& plan, Range range);
  Coroutine reduce_scatter_and_gather(const Call& call);
  void add_terms(const ReducePlan& plan, Range range, ConstView own, View output, Stores stores);
  std::size_t post_sums(const ReducePlan& plan, Range range, View output);
  Coroutine reduce_in_chain(const Call& call);

  // scans.cpp
  Coroutine scan(const Call& call);
  Form post_chunk(const ScanPlan& plan, Range range);
  void copy_own(const ScanPlan& plan, Range range) const;
  void read_chunk(const ScanPlan& plan, Range range);

  Rounds& rounds_;
  NodeChannel& channel_;
  const Members& members_;
  const ZeroCopy& zero_copy_;
  StorePolicy stores_;
  int self_;
  int size_;
  std::size_t chunk_bytes_;
  /// Whether few members lie in another NUMA domain than the member before them, but some do.
  bool chain_saves_traffic_;
  PeerBuffers peers_;
  Chain chain_;
  Scatters scatters_;
  std::vector<const void*> terms_;
  /// A cached copy of the sums that this member writes to the channel with streaming stores.
  SharedBytes sums_;

  /// A tuner for each kind of call, since only calls of one kind have comparable times.
  struct {
    ProtocolTuner all_gather, broadcast, narrowed, narrowed_in_shared_memory, gather_or_widened;
    ProtocolTuner reduce_scatter, reduce, terms_and_sums, sums_alone, scan;
  } tuners_;
};

}  // namespace meshard::detail
