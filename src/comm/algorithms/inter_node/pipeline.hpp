#pragma once

#include <vector>

#include "comm/algorithms/inter_node/staging_ring.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"

namespace meshard::detail {

/// The long collectives across nodes, except all_to_all. Each member owns a slice of the data, and
/// on each node one member leads that slice (see SliceLeaders). A step covers one piece of every
/// slice, and passes through three stages:
///
///   gather_to_leaders  A node's leaders add up the node's terms, or take the root's data, and
///                      send that inward, to the owners.
///   finish_slice       An owner adds the nodes' sums as a tree, and sends the result outward, to
///                      the leaders.
///   distribute         The leaders pass the results to the other members of their node.
///
/// A call skips the stages that it does not need. Each stage runs StagingRing::kLag steps behind
/// the one before, so the network moves data while the node computes.
///
/// Using it needs the HostBackend's lock.
class Pipeline {
 public:
  Pipeline(Rounds& rounds, const Members& members, const SliceLeaders& slice_leaders,
           StagingRing& ring);

  /// The LeaderExchange must have compared the call first.
  Coroutine run(const Call& call, bool into_node_copy);

 private:
  // Where the data comes from, and who gets the result. An all_gather is {owners, all}, and a
  // reduce is {sum, root}.
  enum class Source { sum, root, owners };
  enum class Sink { owners, root, all };

  /// What stays the same for all steps of a call.
  struct Flow {
    const Call& call;
    Slices slices;
    Source source;
    Sink sink;
    DType term;    ///< What a rank passes to the leaders on its node.
    DType wide;    ///< What the leaders and owners add in.
    DType result;  ///< What an owner sends.
    bool into_node_copy;
    std::size_t longest_row = 0;
  };

  struct Step {
    const Flow& flow;
    StagingRing::Slot& slot;
    std::size_t offset;  ///< Of the piece in each slice, in elements.
    std::size_t row;     ///< The elements of the longest piece, and so the rows' pitch.
    bool waits_for_receivers;

    [[nodiscard]] std::size_t count(int slice) const {
      return flow.slices.count(slice, offset, row);
    }

    /// Row `index` of one of the slot's areas, cut to the length of the slice's piece.
    [[nodiscard]] View in(std::byte* area, std::size_t index, int slice, DType dtype) const {
      return {area + (index * row * size_of(dtype)), count(slice), dtype};
    }
  };

  /// The part of one slice's piece that falls into one round on the node.
  struct Part;

  [[nodiscard]] Flow plan(const Call& call, bool into_node_copy) const;
  [[nodiscard]] Step step_of(const Flow& flow, std::size_t number) const;

  Coroutine gather_to_leaders(Step step);
  void post_terms(const Step& step, std::size_t offset, std::size_t count);
  void take_terms(const Step& step, std::size_t offset, std::size_t count);
  void send_inward(const Step& step) const;

  void finish_slice(const Step& step);
  void add_nodes(const Step& step, View output);
  void send_outward(const Step& step, ConstView own) const;

  Coroutine distribute(Step step);
  void keep_results(const Step& step, int leader, const std::byte* rows, std::size_t offset,
                    std::size_t count) const;

  template <class Body>
  void for_each_part(const Step& step, int leader, std::size_t offset, std::size_t count,
                     const Body& body) const;
  [[nodiscard]] DType partial_dtype(const Flow& flow, int node) const;
  [[nodiscard]] bool gets_results(const Flow& flow, int node) const;
  [[nodiscard]] int root_node(const Flow& flow) const { return members_.node_of[flow.call.root]; }

  Rounds& rounds_;
  const Members& members_;
  const SliceLeaders& slice_leaders_;
  StagingRing& ring_;
  int node_;
  std::size_t own_row_;             ///< This rank's slice, as an index in led_slices().
  std::size_t rows_of_node_;        ///< The most slices that any member of this node leads.
  std::vector<const void*> terms_;  ///< By index on this node.
  std::vector<void*> sums_;         ///< By node.
};

}  // namespace meshard::detail
