#pragma once

#include <type_traits>
#include <vector>

#include "comm/algorithms/epilogue.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"
#include "comm/algorithms/selection.hpp"
#include "comm/transports/shm/zero_copy.hpp"

namespace meshard::detail {

/// The collectives of a group on one node. Each goes through its buffers a chunk at a time, and
/// casts and adds as it reads a chunk. A member passes its data on in one of two ways:
///
///   staged     It copies each chunk into the node channel, one chunk in each round.
///   zero-copy  It exposes its buffer: it posts the location, and its peers read from there.
///
/// Each member chooses for itself, so any mix of buffers works. A call that is too short for
/// zero-copy is eager: it takes one round, in which a member waits only for the peers that it
/// reads.
///
/// It runs one call at a time, under the HostBackend's lock.
class IntraNodeCollectives {
 public:
  IntraNodeCollectives(Rounds& rounds, const Members& members, const ZeroCopy& zero_copy);

  /// `call` must stay alive until the coroutine ends. `into_node_copy` means that the output is one
  /// copy that the ranks of the node share.
  Coroutine run(const Call& call, Algorithm algorithm, bool into_node_copy);

  /// A scatter or an all_to_all. In a group that spans nodes, it does the part of an all_to_all
  /// that stays on this node.
  Coroutine scatter(const Call& call);

  Coroutine barrier();

 private:
  using Pattern = NodeChannel::Pattern;
  using Stores = kernels::host::Stores;

  /// Elements between two pauses, in work that needs no round. Pauses let other streams advance.
  static constexpr std::size_t kPiece = std::size_t{128} * 1024;

  /// Which ways of passing data on the members have chosen, as their headers of a call's first
  /// round show.
  struct Protocols {
    bool any_exposed = false;
    bool any_staged = true;
  };

  /// What the round loop needs to know about this rank's part in a call.
  struct RoundPlan {
    std::size_t chunk = 0;   ///< The elements of a slice that one round stages.
    std::size_t length = 0;  ///< The elements of the longest slice that the loop goes through.
    /// The call is too short for zero-copy, so its first round need not wait for all peers.
    bool eager = false;
    bool reads = true;     ///< Whether this rank reads any data from its peers.
    int source = kNobody;  ///< The only peer that it reads from, if there is just one.
    /// How the locations of exposed buffers are posted.
    Pattern location_pattern = Pattern::broadcast;
    Location exposed;
    ProtocolTuner::Sample sample;
  };

  /// For an all_gather, gather or broadcast.
  struct GatherPlan : RoundPlan {
    GatherPlan(const Call& call, int self, int size);

    Slices slices;
    ConstView input;  ///< The call's input, or this rank's slice of the output once that is filled.
    View output;
    View own;
    DType dtype;
    Stores stores;
    bool sends;
  };

  /// For a scatter or an all_to_all.
  struct ScatterPlan : RoundPlan {
    ScatterPlan(const Call& scatter_call, const Members& members);

    const Call& call;
    Slices sent;
    Slices received;
    DType dtype;
    Stores stores;
    bool uneven;
    std::size_t longest_sent = 0;  ///< The most elements for any peer on this node.
  };

  /// For a reduction in which each rank adds up one slice, or the whole.
  struct ReducePlan : RoundPlan {
    ReducePlan(const Call& reduce_call, Slices added, bool sends)
        : call(reduce_call), slices(added), input(sends ? call.input : ConstView()) {}

    [[nodiscard]] Pattern pattern() const {
      return slices.has_one_owner() ? Pattern::broadcast : Pattern::scatter;
    }

    const Call& call;
    Slices slices;
    ConstView input;  ///< Empty on a rank that sends nothing.
  };

  [[nodiscard]] int next(int peer) const { return peer + 1 == size_ ? 0 : peer + 1; }

  // round_loop.hpp. Each kind of plan has its own make_plan, post_chunk and read_chunk.
  template <class Plan>
  Coroutine run_rounds(const Call& call);

  // intra_node_collectives.cpp
  Coroutine run_alone(const Call& call);
  Coroutine fill_node_copy(const Call& call);
  Coroutine end_zero_copy(bool exposes_buffer);
  static Coroutine cast_in_pieces(ConstView input, View output, Stores stores);
  void post_location(Location location, DType dtype);
  Protocols read_protocols(MessageHeader::Form own, Pattern pattern);
  void drop_peer_buffers();
  Awaiter arrival(const RoundPlan& plan);
  [[nodiscard]] bool is_eager(Pattern pattern, std::size_t bytes) const;
  [[nodiscard]] std::size_t chunk_for(Pattern pattern, DType dtype, std::size_t count,
                                      bool one_way) const;

  // moves.cpp
  Coroutine gather(const Call& call);
  [[nodiscard]] GatherPlan make_plan(const Call& call, std::type_identity<GatherPlan> kind);
  MessageHeader::Form post_chunk(const GatherPlan& plan, std::size_t offset, std::size_t count);
  void read_chunk(const GatherPlan& plan, std::size_t offset, std::size_t count,
                  bool own_too) const;
  [[nodiscard]] ScatterPlan make_plan(const Call& call, std::type_identity<ScatterPlan> kind);
  MessageHeader::Form post_chunk(const ScatterPlan& plan, std::size_t offset, std::size_t count);
  void read_chunk(const ScatterPlan& plan, std::size_t offset, std::size_t count,
                  bool own_too) const;
  void copy_own_slice(const ScatterPlan& plan, std::size_t offset, std::size_t count) const;
  void check_counts(const ScatterPlan& plan) const;
  [[nodiscard]] bool needs_another_round(const ScatterPlan& plan, std::size_t done) const;
  void receive(int peer, Pattern pattern, std::size_t prefix, std::size_t offset, View target,
               Stores stores) const;

  // reductions.cpp
  Coroutine reduce(const Call& call);
  [[nodiscard]] ReducePlan make_plan(const Call& call, std::type_identity<ReducePlan> kind);
  MessageHeader::Form post_chunk(const ReducePlan& plan, std::size_t offset, std::size_t count);
  void read_chunk(const ReducePlan& plan, std::size_t offset, std::size_t count, bool own_too);
  Coroutine reduce_scatter_and_gather(const Call& call);
  MessageHeader::Form post_terms(ConstView input, const Slices& slices, std::size_t offset,
                                 std::size_t count, Location exposed, Stores stores, bool first);
  void post_sums(const Call& call, ConstView own, View output, Stores stores);
  void add_terms(const Call& call, Pattern pattern, ConstView own, View output, Stores stores);

  Rounds& rounds_;
  NodeChannel& channel_;
  const Members& members_;
  const ZeroCopy& zero_copy_;
  int self_;
  int size_;
  std::array<std::size_t, 2> capacity_;  ///< By pattern.
  bool may_zero_copy_;
  /// The peers' exposed buffers, by index on this node. All are null between calls.
  std::vector<PeerBuffer> peer_buffers_;
  std::vector<const void*> terms_;
  /// A cached copy of the sums that this member writes to the channel with streaming stores.
  std::vector<std::byte> sums_;

  /// A tuner for each kind of call, since only calls of one kind have comparable times.
  struct {
    ProtocolTuner all_gather, broadcast, narrowed, narrowed_in_shared_memory, gather_or_widened;
    ProtocolTuner all_to_all, scatter, scattered_with_cast;
    ProtocolTuner reduce_scatter, reduce, terms_and_sums, sums_alone;
  } tuners_;
};

}  // namespace meshard::detail
