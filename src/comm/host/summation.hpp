#pragma once

#include <vector>

#include "comm/members.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// The one order in which a group adds: by ascending member inside a node, then a binary tree over
/// the nodes, adjacent pairs first. Nothing else changes a result's bits.
class Summation {
 public:
  explicit Summation(const Members& members);

  /// `reduction.inputs` holds one input for each member.
  void run(const kernels::host::Reduction& reduction);

 private:
  void run_tile(const kernels::host::Reduction& reduction, std::size_t first, std::size_t count);

  const Members& members_;
  std::vector<double> partials_;  ///< A tile for each node, in any accumulator dtype.
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
