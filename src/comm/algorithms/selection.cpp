#include "comm/algorithms/selection.hpp"

#include <array>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

// If the inputs of all ranks together have at most this many bytes, each rank adds up all of them.
// Splitting that work would need a second round, which costs more than it saves.
constexpr std::size_t kReducedWhole = std::size_t{16} * 1024;

Algorithm select_on_one_node(const Call& call, const GroupShape& group) {
  using enum Algorithm;
  const auto is_short = [&] {
    const std::size_t bytes = call.input.bytes();
    return bytes <= kReducedWhole && bytes * group.ranks <= kReducedWhole;
  };
  switch (call.collective) {
    case Collective::barrier: return node_barrier;
    case Collective::all_reduce: return is_short() ? node_reduce_whole : node_reduce_scatter_gather;
    // With two ranks, the root adds the peer's whole input as fast as it would copy the peer's half
    // of the sums.
    case Collective::reduce:
      return group.ranks == 2 || is_short() ? node_reduce_whole : node_reduce_scatter_gather;
    case Collective::reduce_scatter:
    case Collective::reduce_scatter_v: return node_reduce_slices;
    case Collective::scatter:
    case Collective::all_to_all:
    case Collective::all_to_all_v: return node_scatter;
    default: return node_gather;
  }
}

bool fits_leader_tree(const Call& call, const GroupShape& group) {
  const Signature& signature = call.signature;
  if (call.collective == Collective::all_to_all_v || call.collective == Collective::shared_gather ||
      signature.count > group.leader_tree_bytes) {
    return false;
  }
  const std::size_t bytes =
      reduces(call.collective)
          ? call.input.count() *
                size_of(accumulator_of(signature.input_dtype, signature.output_dtype))
          : call.inputs_of_all(group.ranks).total() * size_of(call.transfer_dtype());
  return bytes <= group.leader_tree_bytes;
}

Algorithm select_across_nodes(const Call& call, const GroupShape& group) {
  if (fits_leader_tree(call, group)) return Algorithm::leader_tree;
  return call.collective == Collective::all_to_all || call.collective == Collective::all_to_all_v
             ? Algorithm::pairwise_all_to_all
             : Algorithm::pipeline;
}

Algorithm select_on_gpus(const Call& call, const GroupShape& group) {
  using enum Algorithm;
  if (!reduces(call.collective)) return nccl_move;
  const DType input = call.input.dtype();
  // NCCL's min and max drop NaN.
  const bool compares_floats =
      is_castable_float(input) && (call.op == Op::min || call.op == Op::max);
  if (call.order == SumOrder::ordered || compares_floats) return ordered_sum;
  // NCCL has no reduce-scatter of uneven slices.
  if (call.collective == Collective::reduce_scatter_v) return ordered_in_node;
  if (call.order == SumOrder::native || (input != DType::f16 && input != DType::bf16))
    return nccl_sum;
  return group.nodes == group.ranks ? nccl_sum_widened : ordered_in_node;
}

}  // namespace

Algorithm select_algorithm(const Call& call, const GroupShape& group) {
  if (is_pairwise(call.collective)) return Algorithm::point_to_point;
  if (group.ranks == 1) return Algorithm::local_copy;
  if (call.input.device() != Device::host) return select_on_gpus(call, group);
  return group.nodes == 1 ? select_on_one_node(call, group) : select_across_nodes(call, group);
}

std::string_view name_of(Algorithm algorithm) {
  constexpr std::array<std::string_view, 16> kAlgorithms = {
      "local_copy",   "point_to_point",    "node_barrier",        "node_gather",
      "node_scatter", "node_reduce_whole", "node_reduce_slices",  "node_reduce_scatter_gather",
      "leader_tree",  "pipeline",          "pairwise_all_to_all", "nccl_move",
      "nccl_sum",     "nccl_sum_widened",  "ordered_sum",         "ordered_in_node"};
  static_assert(kAlgorithms.size() == static_cast<std::size_t>(Algorithm::ordered_in_node) + 1);
  return kAlgorithms.at(static_cast<std::size_t>(algorithm));
}

}  // namespace meshard::detail
