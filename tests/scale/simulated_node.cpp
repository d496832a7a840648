#include "scale/simulated_node.hpp"

#include <sys/mman.h>

#include <numeric>
#include <optional>

#include "comm/algorithms/inter_node/inter_node_collectives.hpp"
#include "comm/algorithms/intra_node/node_eager.hpp"
#include "comm/descriptors/hardware.hpp"
#include "core/fail.hpp"
#include "meshard/context.hpp"

namespace meshard::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace): nearly every name is from there.

const std::size_t kChunk = ContextOptions().chunk_bytes;

Topology topology_of(int ranks_on_node, int nodes) {
  Topology topology;
  for (int rank = 0; rank < ranks_on_node * nodes; ++rank) {
    topology.node_of.push_back(rank / ranks_on_node);
    topology.local_rank_of.push_back(rank % ranks_on_node);
  }
  for (const Cpu& cpu : pretended_cpus({2, 4, 2, std::max(ranks_on_node / 16, 1)}))
    topology.places.push_back(cpu.place);
  return topology;
}

Members everyone_in(const Topology& topology) {
  std::vector<int> ranks(topology.node_of.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {"world", ranks, topology};
}

NodeLayout layout_for(const Members& members) {
  // A rank that is alone on its node never uses its NodeChannel, but a layout needs two.
  const std::size_t size = std::max<std::size_t>(members.local_members().size(), 2);
  return {kChunk, size, selects_flag_tree(size, members.domains().size(), {}),
          members.nodes.size() > 1 ? NetworkPlan(members, kChunk, true).window_bytes : 0};
}

}  // namespace

struct SimulatedNode::Rank {
  Rank(const Topology& topology, std::byte* block, MPI_Comm comm)
      : members(everyone_in(topology)),
        channel(block, layout_for(members), members, /*shares_cores=*/false),
        messages(std::make_shared<Endpoint>(comm, comm), std::make_shared<TagRanges>(32'767), 0,
                 members.ranks) {
    shape = {
        .ranks = members.size(), .chunk_bytes = kChunk, .step_bytes = channel.layout().round_bytes};
    if (members.nodes.size() == 1) return;
    across_nodes.emplace(InterNodeCollectives::Services{
        .members = members,
        .nodes_share_memory = true,
        .on_node = members.local_members().size() > 1 ? &on_node : nullptr,
        .channel = messages,
        .chunk_bytes = kChunk,
        .has_fast_network = true,
        .spins = 0,
        .stores = StorePolicy(0),
        .scratch = std::make_shared<ScratchPool>(),
        .library_buffers = library_buffers});
    across_nodes->describe(shape);
  }

  Coroutine start() {
    const Algorithm algorithm = select_algorithm(call, shape);
    if (across_nodes && algorithm == Algorithm::pair_exchange)
      return run_eagerly(*across_nodes->pair(), call, members, false);
    if (across_nodes) return across_nodes->run(call, algorithm, false);
    if (algorithm == Algorithm::node_eager) return run_eagerly(eager, call, members, false);
    return on_node.run(call, algorithm, false);
  }

  Members members;
  NodeChannel channel;
  GroupChannel messages;
  ArenaMap arenas{NodeFile(), 0, 0};
  SingleCopy single_copy;
  ZeroCopy zero_copy{members, arenas, single_copy, kChunk};
  Rounds rounds{channel, members, 0};
  NodeEager eager{rounds};
  IntraNodeCollectives on_node{rounds, members, zero_copy, StorePolicy(0), kChunk};
  LibraryBuffers library_buffers;
  std::optional<InterNodeCollectives> across_nodes;
  GroupShape shape;
  Call call;
  CoroutineRunner runner;
};

SimulatedNode::SimulatedNode(int ranks_on_node, int nodes) : mirror_(ranks_on_node * nodes) {
  Topology topology = topology_of(ranks_on_node, nodes);
  const std::size_t bytes = layout_for(everyone_in(topology)).bytes();
  block_.reset(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
               [bytes](std::byte* block) { munmap(block, bytes); });
  for (topology.rank = 0; topology.rank < ranks_on_node; ++topology.rank) {
    Mirror::act_as(topology.rank);
    ranks_.push_back(std::make_unique<Rank>(topology, block_.get(), mirror_.comm()));
  }
}

SimulatedNode::~SimulatedNode() = default;

void SimulatedNode::run(const std::function<Call(int)>& call_of, const Turn& turn) {
  for (const std::unique_ptr<Rank>& rank : ranks_) {
    const std::uint64_t number = rank->call.number + 1;
    rank->call = call_of(rank->members.self);
    rank->call.number = number;
    rank->call.hints.is_blocking = true;
    rank->call.sign(rank->members.self, rank->members.size(), {});
    rank->runner.start([&] { return rank->start(); });
  }
  for (bool has_advanced = true; std::exchange(has_advanced, false);) {
    for (const std::unique_ptr<Rank>& rank : ranks_) {
      if (!rank->runner.busy()) continue;
      Mirror::act_as(rank->members.self);
      const auto advance = [&] {
        WaitCondition* condition = rank->runner.awaited().condition;
        if (condition != nullptr && !condition->is_met()) return;
        rank->runner.resume();
        has_advanced = true;
      };
      turn ? turn(rank->members.self, advance) : advance();
    }
  }
  for (const std::unique_ptr<Rank>& rank : ranks_) {
    if (rank->runner.busy()) fail(ErrorCode::timeout, "rank {} is stuck", rank->members.self);
  }
}

std::span<std::byte> SimulatedNode::flags() const {
  return {block_.get(), ranks_[0]->channel.layout().table(0)};
}

std::uint64_t SimulatedNode::pieces_added_by(int rank) const {
  return ranks_[0]->channel.progress_of(rank);
}

std::size_t SimulatedNode::staging_bytes_of_a_rank() const {
  const Rank& leader = *ranks_[0];
  const std::size_t shared = leader.channel.layout().bytes() / leader.channel.layout().members;
  if (!leader.across_nodes) return shared;
  // The leader also has two messages of the tree.
  return shared + leader.across_nodes->scratch_bytes() + (2 * leader.shape.step_bytes);
}

}  // namespace meshard::test
