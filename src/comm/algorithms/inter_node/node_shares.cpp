#include "comm/algorithms/inter_node/node_shares.hpp"

#include <algorithm>

namespace meshard::detail {
namespace {

/// The overlap of a slice, which starts at `start` in its share, with a piece of that share.
NodeShares::Run run_of(std::size_t start, std::size_t length, std::size_t offset,
                       std::size_t count) {
  const std::size_t begin = std::max(start, offset);
  const std::size_t end = std::min(start + length, offset + count);
  return begin < end ? NodeShares::Run{begin - start, begin - offset, end - begin}
                     : NodeShares::Run{0, 0, 0};
}

}  // namespace

NodeShares::NodeShares(const Members& members)
    : members_(members),
      are_consecutive_(std::ranges::is_sorted(members.node_of)),
      counts_(members.nodes.size()) {
  runs_.reserve(std::ranges::max(members.nodes, {}, &std::vector<int>::size).size());
}

void NodeShares::divide(const Call& call, int owner) {
  using enum Collective;
  const Collective kind = call.collective;
  const std::size_t whole = call.signature.count;
  is_sliced_ = kind != all_reduce && kind != reduce && kind != broadcast;
  if (is_sliced_) {
    slices_ =
        scatters(kind) ? call.input_slices(members_.size()) : call.output_slices(members_.size());
  } else if (owner != kNobody) {
    slices_ = Slices::only(owner, whole);
  } else {
    slices_ = Slices::even(round_up(ceil_div(whole, counts_.size()), kCacheLine), whole);
  }
  for (int node = 0; node < std::ssize(counts_); ++node) {
    const std::vector<int>& on_node = members_.nodes[node];
    if (are_contiguous()) {
      counts_[node] = slices_.start((is_sliced_ ? on_node.back() : node) + 1) - start(node);
      continue;
    }
    counts_[node] = 0;
    for (const int member : on_node) counts_[node] += slices_.count(member);
  }
  longest_ = std::ranges::max(counts_);
  own_start_ = 0;
  for (int index = 0; is_sliced_ && index < members_.local_index; ++index)
    own_start_ += slices_.count(members_.local_members()[index]);
}

std::span<const NodeShares::Run> NodeShares::runs_of(int node, std::size_t offset,
                                                     std::size_t count) {
  runs_.clear();
  std::size_t in_share = 0;
  const auto add = [&](std::size_t in_buffer, std::size_t length) {
    const Run run = run_of(in_share, length, offset, count);
    if (run.count > 0) runs_.push_back({in_buffer + run.in_buffer, run.in_piece, run.count});
    in_share += length;
  };
  if (are_contiguous()) {
    add(start(node), counts_[node]);
  } else {
    for (const int member : members_.nodes[node]) add(slices_.start(member), slices_.count(member));
  }
  return runs_;
}

NodeShares::Run NodeShares::own_run(std::size_t offset, std::size_t count) const {
  return run_of(own_start_, slices_.count(members_.self), offset, count);
}

}  // namespace meshard::detail
