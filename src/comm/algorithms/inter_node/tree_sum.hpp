#pragma once

#include <vector>

#include "core/shared_bytes.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// Adds terms from all over a group in the fixed order: those of one node one after the other, and
/// the nodes' sums as a binary tree, adjacent pairs first. It changes no term, and works a tile at
/// a time, so the partial sums stay in the cache. One thread at a time may use it.
class TreeSum {
 public:
  struct Term {
    const void* data = nullptr;
    DType dtype = DType::f32;  ///< Equal for the terms of one node.
  };

  /// Takes the indices of each node's terms.
  explicit TreeSum(std::vector<std::vector<int>> nodes);

  Term& operator[](int index) { return terms_[index]; }

  /// Adds the terms in the dtype `wide`. `last` describes the last addition, apart from its inputs.
  void add(DType wide, kernels::host::Reduction last);

 private:
  struct Tile {
    std::size_t offset;
    std::size_t count;
    DType wide;
    Op op;
  };

  /// Lists the terms of a node in `inputs_`, and returns their dtype.
  DType list_inputs(std::size_t node, std::size_t offset);
  /// The sum of `count` nodes. It may use the tiles from `depth` on.
  const void* sum_of(const Tile& tile, std::size_t first, std::size_t count, std::size_t depth);

  std::vector<std::vector<int>> nodes_;
  std::vector<Term> terms_;
  std::vector<const void*> inputs_;
  SharedBytes tiles_;
};

}  // namespace meshard::detail
