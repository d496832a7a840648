#pragma once

#include "comm/algorithms/gpu/gpu_call.hpp"

namespace meshard::detail {

/// A piece of each member's slice of the input. Any may be short or empty.
struct Pieces {
  ConstView input;
  Slices slices;
  std::size_t offset;
  std::size_t length;

  [[nodiscard]] ConstView of(int slice) const { return slices.of(input, slice, offset, length); }
  /// The pitch in the staging memory.
  [[nodiscard]] std::size_t row() const { return round_up(length, kRowAlignment); }
};

/// The step of an ordered sum inside a node: each member adds up the node's terms of the slices
/// that it leads, in the order of the members. The terms reach it in one of three ways.
///
/// - It reads them from the peers' inputs, if those lie in a mapped buffer.
/// - Each member packs its input into the staging memory, and it reads them from there.
/// - Without a PeerRoute, NCCL brings them.
class NodeSum {
 public:
  NodeSum(const GpuCall& reduction, const SumRoute& route);

  /// The staging memory that it needs, in rows of the input's dtype. It is equal on all members.
  [[nodiscard]] std::size_t staged_rows() const;
  static std::size_t most_staged_rows(const SliceLeaders& leaders) {
    return 2 * leaders.most_terms;
  }

  /// Makes the terms readable, on the call's stream. `staged` has those rows, and pieces take turns
  /// on two such views.
  void collect(const Pieces& pieces, View staged, bool is_first) const;

  /// `sum` has all but the terms. Across nodes, its output has a row for each led slice. On a
  /// PeerRoute, `stream` is the call's.
  void add(const Pieces& pieces, View staged, kernels::cuda::Reduction sum,
           cudaStream_t stream) const;

  /// Work behind this may overwrite the terms that have been added so far.
  void release() const;

 private:
  [[nodiscard]] View packed_for(int index, const Pieces& pieces, View staged) const;
  [[nodiscard]] View received(const Pieces& pieces, View staged) const;
  void pack(const Pieces& pieces, View staged) const;
  void exchange(const Pieces& pieces, View staged) const;
  void add_where_they_lie(const Pieces& pieces, const kernels::cuda::Reduction& sum) const;
  void barrier() const;

  const GpuCall& reduction_;
  const Members& members_;
  const SumRoute& route_;
  const SliceLeaders& leaders_;
  bool on_one_node_;
  bool reads_inputs_;
  bool packs_;
  std::size_t most_led_here_;  ///< By any member of this node.
};

}  // namespace meshard::detail
