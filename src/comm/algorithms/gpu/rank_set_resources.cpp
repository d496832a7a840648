#include "comm/algorithms/gpu/rank_set_resources.hpp"

#include <algorithm>
#include <bit>

namespace meshard::detail {
namespace {

/// Collective. Returns the bytes of a new id if this rank `makes` one.
std::string make_unique_id(Bootstrap& setup, const Members& members, bool makes) {
  ncclUniqueId id{};
  setup.all_or_none(kStartingNccl, [&] {
    const ncclResult_t status = makes ? ncclGetUniqueId(&id) : ncclSuccess;
    if (status != ncclSuccess) {
      fail(ErrorCode::nccl, "rank {}: ncclGetUniqueId failed: {}", members.ranks[members.self],
           describe_nccl_error(status));
    }
  });
  return {id.internal, sizeof(id)};
}

/// Inside a node, NCCL gives each peer of a send or receive up to 32 channels of 12 MiB each, which
/// is 2.6 GiB on eight GPUs. This limit keeps the total to 56 channels, but gives each peer at
/// least 8.
int most_pair_channels(const Members& members) {
  const std::size_t peers = members.most_on_a_node() - 1;
  return std::clamp(static_cast<int>(std::bit_floor(56 / std::max<std::size_t>(peers, 1))), 8, 32);
}

NcclCommunicator* start_communicator(const NcclContext& context, const GroupServices& group,
                                     std::string_view id_bytes, int size, int rank,
                                     int most_channels) {
  ncclUniqueId id{};
  id_bytes.copy(id.internal, sizeof(id));
  const SetupWaits::Step step(group.waits, kStartingNccl);
  return &context.manager.connect(id, size, rank, group.waits.scope(), most_channels);
}

NcclCommunicator* start_on_all(const NcclContext& context, const GroupServices& group,
                               int most_channels) {
  const Members& members = group.members;
  if (members.size() == 1) return nullptr;
  // NCCL allocates while it starts, which must not happen beside a pending collective.
  context.device.await_collectives();
  const std::string id = group.bootstrap.broadcast(
      kStartingNccl, make_unique_id(group.bootstrap, members, members.self == 0), 0);
  return start_communicator(context, group, id, members.size(), members.self, most_channels);
}

/// Collective over the group. `part` lists the members of this rank's communicator in order, and
/// all of them give the same list.
NcclCommunicator* start_on_part(const NcclContext& context, const GroupServices& group,
                                const std::vector<int>& part, int most_channels) {
  const int self = group.members.self;
  const bool makes = part.size() > 1 && part[0] == self;
  const std::string own = make_unique_id(group.bootstrap, group.members, makes);
  Bootstrap::Texts ids;
  for (std::size_t index = 1; makes && index < part.size(); ++index) ids[part[index]] = own;
  ids = group.bootstrap.all_to_all(kStartingNccl, ids);
  if (part.size() == 1) return nullptr;
  return start_communicator(
      context, group, makes ? own : ids.at(part[0]), static_cast<int>(part.size()),
      static_cast<int>(std::ranges::find(part, self) - part.begin()), most_channels);
}

bool has_nodes_of_several(const Members& members) {
  return members.nodes.size() > 1 && members.most_on_a_node() > 1;
}

NcclCommunicator* start_node(const NcclContext& context, const GroupServices& group) {
  const Members& members = group.members;
  if (!has_nodes_of_several(members)) return nullptr;
  return start_on_part(context, group, members.local_members(), most_pair_channels(members));
}

NcclCommunicator* start_rail(const NcclContext& context, const GroupServices& group) {
  const Members& members = group.members;
  if (!has_nodes_of_several(members)) return nullptr;
  std::vector<int> rail;
  rail.reserve(members.nodes.size());
  for (const std::vector<int>& node : members.nodes) rail.push_back(node[members.local_index]);
  return start_on_part(context, group, rail, 0);
}

void warn_of_fallback(const NcclContext& context, const Members& members, std::string_view what,
                      const std::string& problem) {
  if (std::exchange(context.has_warned_of_peers, true) || members.self != 0) return;
  context.log.write(LogLevel::warn, "the GPUs of {} cannot read each other's {}: {}",
                    members.describe(), what, problem);
}

}  // namespace

RankSetResources::RankSetResources(const NcclContext& context, const GroupServices& first_group)
    : members(first_group.members),
      channel(first_group.channel),
      tree(members.self, members.size(), context.can_forward),
      slice_leaders(members),
      collectives(start_on_all(context, first_group, 0)),
      pairs(start_on_all(context, first_group, most_pair_channels(members))),
      node(start_node(context, first_group)),
      rail(slice_leaders.even ? start_rail(context, first_group) : nullptr),
      buffers(context.device, context.manager, collectives, context.registration_for(members)) {}

void RankSetResources::allocate_staging(const NcclContext& context, Bootstrap& setup) {
  if (collectives == nullptr || staging) return;
  const bool tries_peers = context.barriers != nullptr && members.most_on_a_node() > 1;
  const std::size_t own_bytes = tries_peers ? PeerRoute::own_bytes(members) : 0;
  staging_bytes = round_up(
      std::max(context.staging_bytes, least_staging_bytes(members, slice_leaders)), kCacheLine);
  const std::shared_ptr<Allocation> memory =
      buffers.allocate(setup, staging_bytes + own_bytes, DType::u8, /*symmetric=*/true);
  sum_streams = std::make_unique<SumStreams>(context.device);
  if (tries_peers) {
    peers = std::make_unique<PeerRoute>(
        context.device, members, memory->view().slice(staging_bytes, own_bytes), *context.barriers);
    std::string problem = map_newest(setup, memory->view());
    if (problem.empty()) problem = peers->check(setup);
    if (!problem.empty()) {
      peers.reset();
      warn_of_fallback(context, members, "memory, so NCCL moves the terms of their sums", problem);
    }
  }
  staging = memory;
}

std::string RankSetResources::map_newest(Bootstrap& setup, View buffer) {
  PeerMemory::Outcome outcome = peers->memory.map(setup, buffer);
  buffers.attach_to_newest(std::move(outcome.mapping));
  return outcome.problem;
}

std::shared_ptr<Allocation> RankSetResources::allocate(const NcclContext& context, Bootstrap& setup,
                                                       const AllocationRequest& request,
                                                       bool is_summed) {
  std::shared_ptr<Allocation> memory =
      buffers.allocate(setup, request.count, request.dtype, request.symmetric);
  if (!peers || !request.symmetric || !is_summed) return memory;
  if (const std::string problem = map_newest(setup, memory->view()); !problem.empty())
    warn_of_fallback(context, members, "new buffer, so their sums copy it first", problem);
  return memory;
}

std::vector<NcclCommunicator*> RankSetResources::communicators() const {
  std::vector<NcclCommunicator*> all = {collectives, pairs, node, rail};
  std::erase(all, nullptr);
  return all;
}

}  // namespace meshard::detail
