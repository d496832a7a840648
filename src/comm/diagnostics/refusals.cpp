#include "comm/diagnostics/refusals.hpp"

#include <algorithm>

#include "core/bytes.hpp"
#include "core/rank_set.hpp"

namespace meshard::detail {
namespace {

// Thousands of ranks may leave at once, and forwarding each notice would flood the others.
constexpr int kMostDeparturesForwarded = 8;

}  // namespace

void Refusals::open(const std::shared_ptr<Endpoint>& endpoint, int tag) {
  channel_.open(endpoint, tag);
  rank_ = endpoint->rank();
  all_ranks_ = RankSet::below(endpoint->size()).ranks();
}

void Refusals::announce(const Scope& scope, const Issued& issued, Reach reach,
                        std::string_view error, const std::vector<int>& peers) {
  Standing& own = own_[scope.id];
  if (own.issued != issued) own = {.issued = issued};
  if (reach == Reach::collectives) ++own.refused;
  std::set<int>& told = told_[scope.id];
  told.insert(peers.begin(), peers.end());
  pass_on(scope.ranks,
          {.rank = rank_,
           .scope = scope.id,
           .serial = ++serial_,
           .standing = own,
           .reach = reach,
           .error = std::string(error)},
          told);
}

void Refusals::withdraw(const Scope& scope) {
  pass_on(scope.ranks, {.rank = rank_, .scope = scope.id, .serial = ++serial_}, told_[scope.id]);
  told_.erase(scope.id);
}

void Refusals::pass_on(const std::vector<int>& ranks, const Notice& notice, std::set<int> peers) {
  if (!channel_.is_open()) return;
  ByteWriter out;
  out.put(notice.rank);
  out.put(notice.scope);
  out.put(notice.serial);
  out.put(notice.standing);
  out.put(notice.reach);
  out.text(notice.error);
  const auto message = std::make_shared<const std::string>(std::move(out.bytes));
  const auto self = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  for (const int member : gossip_partners(self, static_cast<int>(ranks.size())))
    peers.insert(ranks[member]);
  peers.erase(notice.rank);
  for (const int peer : peers) channel_.send(peer, message);
}

void Refusals::poll() {
  if (!channel_.is_open()) return;
  for (const std::string& message : channel_.receive()) {
    ByteReader in(message);
    Notice notice;
    in.get(notice.rank);
    in.get(notice.scope);
    in.get(notice.serial);
    in.get(notice.standing);
    in.get(notice.reach);
    notice.error = in.text();
    if (notice.reach == Reach::context) {
      // Every rank forwards this notice once, so that it spreads even while most ranks are not
      // waiting.
      if (!context_failure_) pass_on(all_ranks_, context_failure_.emplace(std::move(notice)));
      continue;
    }
    Notice& latest = notices_[{notice.scope, notice.rank}];
    if (notice.serial <= latest.serial) continue;
    latest = std::move(notice);
    // The rank that waits for a message from one that has left need not be its gossip partner.
    if (latest.reach == Reach::everything && departures_forwarded_++ < kMostDeparturesForwarded)
      pass_on(all_ranks_, latest);
  }
}

const Refusals::Notice* Refusals::blocking_notice(const Operation& operation) const {
  for (const auto& [key, notice] : notices_)
    if (blocks(notice, operation)) return &notice;
  return nullptr;
}

bool Refusals::blocks(const Notice& notice, const Operation& operation) const {
  const bool is_partner = notice.rank == operation.to || notice.rank == operation.from;
  const bool is_peer =
      is_partner || operation.signature.collective == Collective::neighbor_exchange;
  if (notice.reach == Reach::everything)
    return operation.is_pairwise() ? is_peer
                                   : std::ranges::count(operation.scope->ranks, notice.rank) > 0;
  if (notice.scope != operation.scope->id || notice.error.empty()) return false;
  if (notice.reach == Reach::cancelled) return is_peer;
  if (notice.reach == Reach::departed && operation.is_pairwise()) return is_partner;
  // Ranks that were refused the same calls are still in step.
  const auto own = own_.find(operation.scope->id);
  if (own != own_.end() && own->second >= notice.standing) return false;
  const std::uint64_t last =
      notice.standing.issued.at(static_cast<std::size_t>(operation.call_kind));
  return notice.reach == Reach::messages ? is_peer : operation.number > last;
}

}  // namespace meshard::detail
