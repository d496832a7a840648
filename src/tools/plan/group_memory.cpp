#include "tools/plan/group_memory.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "meshard/context_options.hpp"

namespace meshard::tools {
namespace {

// The figures of "What groups cost" in docs/gpus.md, which the simulator charges too.
constexpr std::size_t kCommunicatorBytes = std::size_t{16} << 20;
constexpr std::size_t kRingBytes = std::size_t{512} << 20;
constexpr std::size_t kPeerChannelBytes = std::size_t{12} << 20;
// All peers on other nodes share one pool for messages: 32 channels of 16 steps of 128 KiB.
constexpr std::size_t kNetworkPoolBytes = std::size_t{64} << 20;

/// How the groups of one list of ranks are used. NCCL connects only what is used.
struct RankListUse {
  bool has_collectives = false;
  bool sums_16_bits = false;
  std::size_t message_peers = 0;
};

/// By the axes along which the ranks differ, since groups of the same ranks share their memory.
class RankLists {
 public:
  explicit RankLists(const detail::MeshShape& mesh) : mesh_(mesh) {}

  RankListUse& along(const detail::Axes& axes) {
    detail::Axes key;
    for (const Axis& axis : mesh_.axes()) {
      if (axis.size > 1 && detail::has(axes, axis.name)) key.push_back(axis.name);
    }
    return uses[key];
  }

  void add_sum(const detail::Axes& axes, DType dtype) {
    RankListUse& use = along(axes);
    use.has_collectives = true;
    use.sums_16_bits = use.sums_16_bits || size_of(dtype) < sizeof(float);
  }

  std::map<detail::Axes, RankListUse> uses;

 private:
  const detail::MeshShape& mesh_;
};

detail::Axes axis_names_of(const std::vector<Axis>& axes) {
  detail::Axes names;
  for (const Axis& axis : axes) names.push_back(axis.name);
  return names;
}

RankLists find_rank_lists(const PlanRequest& request, const detail::Plan& plan) {
  RankLists lists(request.mesh);
  // The gradient norm is summed over a stage, and over all stages.
  lists.add_sum(axis_names_of(request.stage_axes), DType::f32);
  lists.add_sum(axis_names_of(request.mesh.axes()), DType::f32);
  for (const detail::Plan::Bucket& bucket : plan.buckets) {
    for (const DType dtype : {bucket.policy.grad, bucket.policy.reduce}) {
      lists.add_sum(plan.shard_groups[plan.units[bucket.unit].shard_group].axes, dtype);
      lists.add_sum(bucket.sum_axes, dtype);
    }
    lists.add_sum({"tp"}, bucket.policy.param);
  }
  // Muon's exchanges may reach any rank of the stage.
  if (request.optimizer == "muon")
    lists.along(axis_names_of(request.stage_axes)).message_peers = request.mesh.positions() - 1;
  // A mesh makes a group for each of its axes, used or not.
  for (const Axis& axis : request.mesh.axes()) {
    RankListUse& use = lists.along({axis.name});
    if (axis.name == "ep")
      use.message_peers = std::max<std::size_t>(use.message_peers, axis.size - 1);
    if (axis.name == "pp") use.message_peers = std::min(axis.size - 1, 2);
  }
  return lists;
}

/// How many ranks of the list lie on rank 0's node.
std::size_t ranks_on_first_node(const PlanRequest& request, const detail::Axes& axes) {
  std::vector<int> ranks = {0};
  for (const std::string& axis : axes) {
    const int stride = request.mesh.stride(request.mesh.index_of(axis));
    for (const int base : std::vector(ranks)) {
      const int end = std::min(base + (request.mesh.size(axis) * stride), request.ranks_per_node);
      for (int rank = base + stride; rank < end; rank += stride) ranks.push_back(rank);
    }
  }
  return ranks.size();
}

/// Follows the communicators of RankSetResources, and its limit on the channels for each peer.
std::size_t bytes_of_rank_list(const RankListUse& use, std::size_t ranks, std::size_t on_node) {
  const std::size_t local_peers = on_node - 1;
  const std::size_t channels =
      std::clamp<std::size_t>(std::bit_floor(56 / std::max<std::size_t>(local_peers, 1)), 8, 32);
  const std::size_t summing_peers = use.sums_16_bits ? local_peers : 0;
  const std::size_t message_peers = std::min(use.message_peers, local_peers);
  const std::size_t peer_bytes = channels * kPeerChannelBytes;

  std::size_t bytes = ContextOptions().gpu_staging_bytes + (2 * kCommunicatorBytes);
  if (use.has_collectives) bytes += kRingBytes;
  // On one node, sums and messages share a communicator.
  if (ranks == on_node) return bytes + (std::max(summing_peers, message_peers) * peer_bytes);
  bytes += (summing_peers + message_peers) * peer_bytes;
  if (use.message_peers > 0) bytes += kNetworkPoolBytes;
  // One more communicator joins the node, and one the ranks of equal place on all nodes.
  if (on_node > 1) bytes += (2 * kCommunicatorBytes) + (use.sums_16_bits ? kRingBytes : 0);
  return bytes;
}

}  // namespace

std::size_t estimate_group_memory(const PlanRequest& request, const detail::Plan& plan) {
  if (request.device == Device::host) return 0;
  const RankLists lists = find_rank_lists(request, plan);
  std::size_t bytes = 0;
  for (const auto& [axes, use] : lists.uses) {
    std::size_t ranks = 1;
    for (const std::string& axis : axes) ranks *= request.mesh.size(axis);
    if (ranks > 1) bytes += bytes_of_rank_list(use, ranks, ranks_on_first_node(request, axes));
  }
  // Node shards are gathered by a group of the node's ranks.
  for (int index = 0; index < std::ssize(plan.shard_groups); ++index) {
    const std::size_t on_node = plan.shard_groups[index].fewest_on_a_node;
    const auto has_node_shard = [&](const detail::Plan::Unit& unit) {
      return unit.shard_group == index && unit.node_bytes > 0;
    };
    if (on_node > 1 && std::ranges::any_of(plan.units, has_node_shard))
      bytes += bytes_of_rank_list({.has_collectives = true}, on_node, on_node);
  }
  return bytes;
}

}  // namespace meshard::tools
