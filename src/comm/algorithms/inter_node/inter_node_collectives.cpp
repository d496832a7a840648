#include "comm/algorithms/inter_node/inter_node_collectives.hpp"

#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

/// The terms of a TreeSum: the members themselves, or one sum from each node.
std::vector<std::vector<int>> terms_by_node(const InterNodeCollectives::Services& services) {
  if (!services.nodes_share_memory) return services.members.nodes;
  std::vector<std::vector<int>> nodes(services.members.nodes.size());
  for (int node = 0; node < std::ssize(nodes); ++node) nodes[node] = {node};
  return nodes;
}

}  // namespace

InterNodeCollectives::InterNodeCollectives(const Services& services)
    : apart_(services.nodes_share_memory ? std::nullopt
                                         : std::optional(services.members.one_to_a_node())),
      members_(apart_ ? *apart_ : services.members),
      on_node_(services.on_node),
      plan_(members_, services.chunk_bytes, services.has_fast_network),
      scratch_(services.scratch),
      bruck_bytes_(
          std::max(plan_.window_bytes / plan_.most_on_a_node, Bruck::least_bytes(members_.size()))),
      bruck_uses_workspace_(on_node_ != nullptr &&
                            on_node_->rounds().channel().layout().workspace_bytes >= bruck_bytes_),
      scratch_bytes_(
          std::max({Pairwise::memory_bytes(plan_), on_node_ == nullptr ? plan_.window_bytes : 0,
                    bruck_uses_workspace_ ? 0 : bruck_bytes_})),
      sum_(terms_by_node(services)),
      direct_(services.library_buffers),
      bruck_(members_, services.channel),
      pairwise_(on_node_ != nullptr ? &on_node_->scatters() : nullptr, members_, services.channel,
                plan_, services.stores),
      pipeline_(on_node_, members_, services.channel, plan_, sum_, services.stores) {
  if (members_.size() == 2) {
    pair_.emplace(members_, services.channel, plan_, services.spins);
  } else {
    leaders_.emplace(on_node_ != nullptr ? &on_node_->rounds() : nullptr, members_,
                     services.channel, plan_.first_step_bytes, sum_, services.nodes_share_memory);
  }
  // Reserved now, so that calls need not allocate.
  scratch_->reserve(1, scratch_bytes_);
}

void InterNodeCollectives::describe(GroupShape& shape) const {
  shape.nodes = static_cast<int>(members_.nodes.size());
  shape.most_on_a_node = static_cast<int>(plan_.most_on_a_node);
  shape.fewest_on_a_node = static_cast<int>(plan_.fewest_on_a_node);
  shape.nodes_add = !apart_;
  shape.step_bytes = plan_.first_step_bytes;
}

Coroutine InterNodeCollectives::run(const Call& call, Algorithm algorithm, bool into_node_copy) {
  if (leaders_ && algorithm == Algorithm::leader_tree) return leaders_->run(call, nullptr);
  return run_long(call, algorithm, into_node_copy);
}

Coroutine InterNodeCollectives::run_long(const Call& call, Algorithm algorithm,
                                         bool into_node_copy) {
  area_ = &scratch_->take(scratch_bytes_);
  const std::span scratch(area_->memory(), scratch_bytes_);
  DirectAccess usable;
  if (algorithm == Algorithm::pipeline) usable = pipeline_.prepare(call, into_node_copy);
  if (algorithm == Algorithm::pairwise) usable = Pairwise::usable(call);
  Agreement all{.facts = direct_.offer(call, usable)};
  if (has_pair_counts(call.collective))
    all.balance = call.balance_of_slices(members_.self, members_.size());
  must_finish_ = call.hints.is_blocking;
  // This is also a barrier: after it, no rank still reads a slot, or the old contents of a node's
  // shared copy.
  co_await agree(call, all);
  if (all.balance != 0) co_await report_unequal_counts(call);
  Agreement again;
  if (DirectBuffers::needs_guard(all)) co_await agree(call, again);

  const DirectAccess direct = direct_.decide(all);
  if (on_node_ != nullptr) on_node_->rounds().begin(call.signature, call.number);
  if (algorithm == Algorithm::pipeline) {
    // GCC 12 would evaluate both branches inside the operand of co_await.
    const std::span window = on_node_ != nullptr ? on_node_->rounds().channel().window() : scratch;
    co_await pipeline_.run(direct, window);
  } else if (algorithm == Algorithm::pairwise) {
    co_await pairwise_.run(call, direct, scratch);
  } else {
    const DType dtype = call.transfer_dtype();
    co_await bruck_.run(call.input, call.output, dtype,
                        memory_for_bruck(2 * call.input.count() * size_of(dtype)));
  }
  if (DirectBuffers::needs_closing(all)) co_await agree(call, again);
  must_finish_ = false;
  direct_.end_call();
  std::exchange(area_, nullptr)->give_back();
}

Coroutine InterNodeCollectives::agree(const Call& call, Agreement& agreement) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): one of the two is there.
  return pair_ ? pair_->agree(call, agreement) : leaders_->run(call, &agreement);
}

// The checksum has shown that two counts differ. Only now are all counts sent, to find which.
Coroutine InterNodeCollectives::report_unequal_counts(const Call& call) {
  const int size = members_.size();
  std::vector<std::uint64_t> counts(size);
  for (int peer = 0; peer < size; ++peer) counts[peer] = call.input_slices(size).count(peer);
  std::vector<std::uint64_t> sent(size);
  co_await bruck_.run(counts, sent, DType::u64, memory_for_bruck(Bruck::least_bytes(size)));
  Agreement found;
  const Slices expected = call.output_slices(size);
  for (int peer = size - 1; peer >= 0; --peer) {
    if (sent[peer] != expected.count(peer))
      found.unequal = {members_.ranks[peer], members_.ranks[members_.self], sent[peer],
                       expected.count(peer)};
  }
  co_await agree(call, found);
  throw unequal_counts(found.unequal.sender, found.unequal.sent, found.unequal.receiver,
                       found.unequal.expected);
}

std::span<std::byte> InterNodeCollectives::memory_for_bruck(std::size_t wanted) const {
  const std::size_t bytes = std::min(wanted, bruck_bytes_);
  if (!bruck_uses_workspace_) return {area_->memory(), bytes};
  NodeChannel& channel = on_node_->rounds().channel();
  const std::size_t start = members_.local_index * channel.layout().workspace_bytes;
  channel.prepare_window(start + bytes);
  return channel.window().subspan(start, bytes);
}

std::weak_ptr<const void> InterNodeCollectives::give_up(
    const std::shared_ptr<const void>& node_memory) {
  std::shared_ptr<ScratchPool::Area> area;
  if (area_ != nullptr) {
    area.reset(std::exchange(area_, nullptr),
               [pool = scratch_](ScratchPool::Area* taken) { taken->give_back(); });
  }
  const std::tuple all_memory(area, node_memory, direct_.owners(),
                              leaders_ ? leaders_->memory() : nullptr);
  const std::shared_ptr<const void> memory = std::make_shared<decltype(all_memory)>(all_memory);
  const std::shared_ptr<const void> callers = std::make_shared<char>();
  const BufferKeeper keeper = [&](ConstView buffer) {
    return direct_.must_come_back(buffer) ? callers : memory;
  };
  if (pair_) pair_->give_up();
  if (leaders_) leaders_->abandon(keeper);
  bruck_.abandon(keeper);
  pairwise_.abandon(keeper);
  pipeline_.abandon(keeper);
  must_finish_ = false;
  direct_.end_call();
  return callers;
}

}  // namespace meshard::detail
