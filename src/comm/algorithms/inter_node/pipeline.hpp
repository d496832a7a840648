#pragma once

#include <vector>

#include "comm/algorithms/inter_node/staging_ring.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"

namespace meshard::detail {

/// The long collectives across nodes, but for all_to_all. Each member owns a slice of the data, and
/// on each node one member carries it. A block, which is a piece of every slice, passes three
/// stages:
///
///   collect  a node's carriers add up its terms, or take the root's data, and send that to the
///   owners settle   an owner adds the nodes' sums in their tree, and sends the result to the
///   carriers spread   the carriers share the results on their nodes
///
/// A call leaves out what it does not need. Each stage works some blocks behind the one before, so
/// the network moves those while the node works.
class Pipeline {
 public:
  Pipeline(Rounds& rounds, const Members& members, const SliceLeaders& slice_leaders,
           StagingRing& ring);

  /// The members have agreed on the call.
  Coroutine run(const Call& call, bool into_node_copy);

 private:
  enum class Source { sum, root, owners };
  enum class Sink { owners, root, all };

  struct Flow {
    const Call& call;
    Slices slices;
    Source source;
    Sink sink;
    DType term;    ///< What a rank gives its carriers.
    DType wide;    ///< What they make of it.
    DType result;  ///< What an owner sends.
    bool into_node_copy;
    std::size_t longest_row = 0;
  };

  struct Step {
    const Flow& flow;
    StagingRing::Slot& slot;
    std::size_t offset;  ///< In each slice.
    std::size_t row;     ///< The longest piece.
    bool waits_for_receivers;

    [[nodiscard]] std::size_t count(int slice) const {
      return flow.slices.count(slice, offset, row);
    }

    /// A row of an area, as long as the slice's piece.
    [[nodiscard]] View in(std::byte* area, std::size_t index, int slice, DType dtype) const {
      return {area + (index * row * size_of(dtype)), count(slice), dtype};
    }
  };

  /// A stretch of one slice's piece, among the rows of a carrier.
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
  std::size_t own_row_;             ///< Among the slices that this rank carries.
  std::size_t rows_of_node_;        ///< The most that any neighbour carries.
  std::vector<const void*> terms_;  ///< By neighbour.
  std::vector<void*> sums_;         ///< By node.
};

}  // namespace meshard::detail
