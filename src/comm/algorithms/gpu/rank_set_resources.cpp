#include "comm/algorithms/gpu/rank_set_resources.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace meshard::detail {
namespace {

constexpr std::string_view kStartingNccl = "starting NCCL";

/// Collective. Member `maker` makes an id, and all members return it.
ncclUniqueId broadcast_unique_id(Bootstrap& setup, const Members& members, int maker) {
  ncclUniqueId id{};
  setup.all_or_none(kStartingNccl, [&] {
    const ncclResult_t status = members.self == maker ? ncclGetUniqueId(&id) : ncclSuccess;
    if (status != ncclSuccess) {
      fail(ErrorCode::nccl, "rank {}: ncclGetUniqueId failed: {}", members.ranks[maker],
           describe_nccl_error(status));
    }
  });
  const std::string bytes = setup.broadcast(kStartingNccl, {id.internal, sizeof(id)}, maker);
  std::memcpy(id.internal, bytes.data(), sizeof(id));
  return id;
}

/// Inside a node, NCCL gives each peer of a send or receive up to 32 channels of 12 MiB each, which
/// is 2.6 GiB on eight GPUs. This limit keeps the total to 56 channels, but gives each peer at
/// least 8.
int most_pair_channels(const Members& members) {
  const std::size_t peers = std::ranges::max(members.nodes, {}, &std::vector<int>::size).size() - 1;
  return std::clamp(static_cast<int>(std::bit_floor(56 / std::max<std::size_t>(peers, 1))), 8, 32);
}

NcclCommunicator* start_communicator(const NcclContext& context, const GroupServices& group,
                                     const ncclUniqueId& id, int size, int rank,
                                     int most_channels) {
  const SetupWaits::Step step(group.waits, kStartingNccl);
  return &context.manager.connect(id, size, rank, group.waits.scope(), most_channels);
}

NcclCommunicator* start_on_all(const NcclContext& context, const GroupServices& group,
                               int most_channels) {
  const Members& members = group.members;
  if (members.size() == 1) return nullptr;
  // NCCL allocates while it starts, which must not happen beside a pending collective.
  context.device.await_collectives();
  return start_communicator(context, group, broadcast_unique_id(group.bootstrap, members, 0),
                            members.size(), members.self, most_channels);
}

NcclCommunicator* start_rail(const NcclContext& context, const GroupServices& group) {
  const Members& members = group.members;
  const std::vector<int>& makers = members.nodes[0];
  if (members.nodes.size() == 1 || makers.size() == 1) return nullptr;
  std::vector<ncclUniqueId> ids;
  ids.reserve(makers.size());
  for (const int maker : makers)
    ids.push_back(broadcast_unique_id(group.bootstrap, members, maker));
  return start_communicator(context, group, ids[members.local_index],
                            static_cast<int>(members.nodes.size()), members.node_of[members.self],
                            0);
}

}  // namespace

RankSetResources::RankSetResources(const NcclContext& context, const GroupServices& first_group)
    : members(first_group.members),
      channel(first_group.channel),
      tree(members.self, members.size(), context.can_forward),
      slice_leaders(members),
      collectives(start_on_all(context, first_group, 0)),
      pairs(start_on_all(context, first_group, most_pair_channels(members))),
      rail(slice_leaders.even ? start_rail(context, first_group) : nullptr),
      buffers(context.device, context.manager, collectives, context.registration_for(members)) {}

void RankSetResources::allocate_staging(const NcclContext& context, Bootstrap& setup) {
  if (collectives == nullptr || staging) return;
  staging = buffers.allocate(
      setup, std::max(context.staging_bytes, least_staging_bytes(members, slice_leaders)),
      DType::u8, /*symmetric=*/true);
}

std::vector<NcclCommunicator*> RankSetResources::communicators() const {
  std::vector<NcclCommunicator*> all = {collectives, pairs, rail};
  std::erase(all, nullptr);
  return all;
}

}  // namespace meshard::detail
