#pragma once

#include <span>
#include <vector>

#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Divides the whole buffer of a call among the nodes. If the call has a slice for each member, a
/// node's share is its members' slices, one after the other. Otherwise it is an equal part. One
/// thread at a time may use it.
class NodeShares {
 public:
  /// A stretch that is contiguous both in the buffer and in a share. All are in elements.
  struct Run {
    std::size_t in_buffer;
    std::size_t in_piece;  ///< From the start of the piece that was asked for.
    std::size_t count;
  };

  explicit NodeShares(const Members& members);

  /// With `owner`, that node gets all of a buffer without slices.
  void divide(const Call& call, int owner = kNobody);

  [[nodiscard]] std::size_t count(int node) const { return counts_[node]; }
  [[nodiscard]] std::size_t longest() const { return longest_; }

  /// Whether each share is a single run.
  [[nodiscard]] bool are_contiguous() const {
    return !is_sliced_ || (are_consecutive_ && !slices_.is_displaced());
  }
  /// For such a share: where it starts in the buffer.
  [[nodiscard]] std::size_t start(int node) const {
    return slices_.start(is_sliced_ ? members_.nodes[node][0] : node);
  }

  /// The runs of a piece of a share. They are valid until the next call of this method.
  std::span<const Run> runs_of(int node, std::size_t offset, std::size_t count);

  /// The part of this member's slice that lies in a piece of its node's share. Here `in_buffer`
  /// counts from the start of that slice.
  [[nodiscard]] Run own_run(std::size_t offset, std::size_t count) const;

 private:
  const Members& members_;
  bool are_consecutive_;  ///< Whether each node's members have consecutive numbers.
  bool is_sliced_ = false;
  Slices slices_ =
      Slices::even(0, 0);  ///< By member if the call has slices, and otherwise by node.
  std::vector<std::size_t> counts_;
  std::size_t longest_ = 0;
  std::size_t own_start_ = 0;  ///< Of this member's slice, in its node's share.
  std::vector<Run> runs_;
};

}  // namespace meshard::detail
