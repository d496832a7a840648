#include "comm/algorithms/gpu/rank_set_cache.hpp"

#include <algorithm>
#include <utility>

#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

// Starting NCCL takes from a tenth of a second to minutes. So a rank keeps this many unused sets,
// for programs that alternate among a few groups.
constexpr std::size_t kUnusedSetsKept = 2;

// Each may hold a gigabyte.
constexpr std::size_t kUnusedSetsToWarnOf = 8;

/// Names a set on all its ranks: its first group's serial number, and its first rank.
using RankSetId = std::pair<std::uint64_t, std::uint64_t>;

/// A set is freed if none of its ranks uses it, and any of them has too many unused sets.
struct Votes {
  std::int64_t unused = 0;
  std::int64_t evicted = 0;
};
using VotesBySet = std::map<RankSetId, Votes>;

RankSetId id_of(const RankSetResources& set) {
  return {set.channel->serial(), set.members.ranks[0]};
}

std::string encode_votes(const VotesBySet& votes) {
  ByteWriter out;
  for (const auto& [id, count] : votes)
    out.put(id.first).put(id.second).number(count.unused).number(count.evicted);
  return std::move(out.bytes);
}

VotesBySet add_votes(VotesBySet votes, std::string_view encoded) {
  for (ByteReader in(encoded); !in.at_end();) {
    RankSetId id;
    in.get(id.first);
    in.get(id.second);
    votes[id].unused += in.number();
    votes[id].evicted += in.number();
  }
  return votes;
}

}  // namespace

std::shared_ptr<RankSetResources> RankSetCache::find_or_make(const GroupServices& group) {
  auto found = sets_.find(group.members.ranks);
  if (found == sets_.end())
    found = sets_.emplace(group.members.ranks, std::make_shared<RankSetResources>(context_, group))
                .first;
  found->second->allocate_staging(context_, group.bootstrap);
  found->second->latest_group_serial = group.channel->serial();
  return found->second;
}

void RankSetCache::free_unused(Bootstrap& setup) {
  std::vector<RankSetResources*> unused;
  for (const auto& [ranks, set] : sets_) {
    // The staging memory is one of the symmetric buffers.
    if (set.use_count() == 1 && set->buffers.live_symmetric_buffers() <= (set->staging ? 1U : 0U))
      unused.push_back(set.get());
  }
  std::ranges::sort(unused, {}, &RankSetResources::latest_group_serial);
  const std::size_t evicted = unused.size() - std::min(unused.size(), kUnusedSetsKept);

  VotesBySet votes;
  for (std::size_t index = 0; index < unused.size(); ++index)
    votes[id_of(*unused[index])] = {.unused = 1, .evicted = index < evicted ? 1 : 0};
  votes =
      add_votes({}, setup.all_reduce("freeing NCCL's communicators", "votes", encode_votes(votes),
                                     [](std::string& left, std::string_view right) {
                                       left = encode_votes(add_votes(add_votes({}, left), right));
                                     }));
  const std::size_t kept = std::erase_if(unused, [&](const RankSetResources* set) {
    const Votes& of_set = votes[id_of(*set)];
    return of_set.unused < set->members.size() || of_set.evicted == 0;
  });
  if (kept >= kUnusedSetsToWarnOf && !std::exchange(has_warned_, true)) {
    context_.log.write(LogLevel::warn,
                       "{} dropped groups still hold GPU memory, which NCCL frees only with all "
                       "their ranks present; have all ranks call context.world().split(kNobody) "
                       "now and then",
                       kept);
  }
  if (unused.empty()) return;

  // NCCL frees memory, which must not happen beside a pending collective.
  context_.device.await_collectives();
  // Destroy them in the same order on all ranks, because destroying a communicator waits for its
  // other ranks.
  std::ranges::sort(unused, {}, [](const RankSetResources* set) { return id_of(*set); });
  for (RankSetResources* set : unused) {
    set->buffers.deregister_all();
    context_.manager.destroy(set->communicators());
    sets_.erase(sets_.find(set->members.ranks));
  }
}

void RankSetCache::deregister_buffers() {
  for (const auto& [ranks, set] : sets_) set->buffers.deregister_all();
}

}  // namespace meshard::detail
