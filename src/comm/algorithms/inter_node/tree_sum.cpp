#include "comm/algorithms/inter_node/tree_sum.hpp"

#include <array>
#include <bit>

#include "core/views.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kTileBytes = 4096;

}  // namespace

TreeSum::TreeSum(std::vector<std::vector<int>> nodes)
    : nodes_(std::move(nodes)),
      tiles_(make_shared_bytes((std::bit_width(nodes_.size()) + 1) * kTileBytes)) {
  for (const std::vector<int>& node : nodes_) {
    terms_.resize(terms_.size() + node.size());
    inputs_.reserve(node.size());
  }
}

void TreeSum::add(DType wide, kernels::host::Reduction last) {
  if (nodes_.size() == 1) {
    last.input_dtype = list_inputs(0, 0);
    last.inputs = inputs_;
    kernels::host::reduce(last);
    return;
  }
  std::array<const void*, 2> halves{};
  last.inputs = halves;
  if (terms_.size() == 2 && terms_[0].dtype == terms_[1].dtype) {
    halves = {terms_[0].data, terms_[1].data};
    last.input_dtype = terms_[0].dtype;
    kernels::host::reduce(last);
    return;
  }
  const View output = last.output;
  const std::size_t left = std::bit_floor(nodes_.size() - 1);
  last.input_dtype = wide;
  for (std::size_t done = 0; done < output.count(); done += elements_in(kTileBytes, wide)) {
    last.output = clamp(output, done, elements_in(kTileBytes, wide));
    const Tile tile{done, last.output.count(), wide, last.op};
    halves = {sum_of(tile, 0, left, 0), sum_of(tile, left, nodes_.size() - left, 1)};
    kernels::host::reduce(last);
  }
}

DType TreeSum::list_inputs(std::size_t node, std::size_t offset) {
  const DType dtype = terms_[nodes_[node][0]].dtype;
  inputs_.clear();
  for (const int index : nodes_[node])
    inputs_.push_back(static_cast<const std::byte*>(terms_[index].data) +
                      (offset * size_of(dtype)));
  return dtype;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
const void* TreeSum::sum_of(const Tile& tile, std::size_t first, std::size_t count,
                            std::size_t depth) {
  const View sum(tiles_.get() + (depth * kTileBytes), tile.count, tile.wide);
  if (count == 1) {
    const DType dtype = list_inputs(first, tile.offset);
    if (inputs_.size() == 1 && dtype == tile.wide) return inputs_[0];
    kernels::host::reduce({.inputs = inputs_, .input_dtype = dtype, .output = sum, .op = tile.op});
    return sum.data();
  }
  const std::size_t left = std::bit_floor(count - 1);
  const std::array halves = {sum_of(tile, first, left, depth),
                             sum_of(tile, first + left, count - left, depth + 1)};
  kernels::host::reduce({.inputs = halves, .input_dtype = tile.wide, .output = sum, .op = tile.op});
  return sum.data();
}

}  // namespace meshard::detail
