#include "comm/diagnostics/comparisons.hpp"

#include <algorithm>
#include <tuple>

#include "comm/bootstrap/mpi_calls.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

// A call of eight ranks takes 14 messages, but not all calls are pending at once.
constexpr std::size_t kSpareMessagesPerComparison = 8;

/// The signature of what a point-to-point call or a call with pair counts sends to one member, or
/// receives from it.
Signature transfer_with(int peer, Collective side, const TrackedCall& call, int size) {
  if (call.neighbors != nullptr) return call.signature;
  if (is_pairwise(call.collective)) return call.half(side);
  Signature signature = call.signature;
  signature.count =
      (side == Collective::send ? call.input_slices(size) : call.output_slices(size)).count(peer);
  return signature;
}

template <class Item>
Item& move_first(std::list<Item>& from, std::list<Item>& to) {
  to.splice(to.end(), from, from.begin());
  return to.back();
}

}  // namespace

// Among members with equal hashes, the lowest rank is kept, so that all members name the same
// ranks.
void Comparisons::Summary::merge(const Summary& other) {
  if (std::tie(other.lowest.hash, other.lowest.side.rank) <
      std::tie(lowest.hash, lowest.side.rank)) {
    lowest = other.lowest;
  }
  if (std::tie(other.highest.hash, highest.side.rank) >
      std::tie(highest.hash, other.highest.side.rank)) {
    highest = other.highest;
  }
  balance += other.balance;
}

Comparisons::Comparisons(std::size_t capacity)
    : spare_(capacity), spare_messages_(capacity * kSpareMessagesPerComparison) {}

Comparisons::Ticket Comparisons::start(const ComparedGroup& group, const TrackedCall& call,
                                       std::uint64_t slices) {
  if (spare_.empty()) spare_.emplace_back();
  Comparison& comparison = move_first(spare_, awaiting_children_);
  latest_ = &comparison;
  comparison.group = &group;
  comparison.call = &call;
  const Members& members = group.members;
  if (!is_pairwise(call.collective)) {
    const Summary::Extreme own{
        mix(mix(call.hash(call.graph), slices), group.serial),
        {members.ranks[members.self], call.signature, slices, group.serial, call.graph}};
    comparison.summary = {own, own, call.balance(members.self, members.size())};
    for (const int child : group.tree.children) {
      receive(comparison, comparison.from_children, child, Traffic::signature);
    }
    for (const int source : group.tree.sources) {
      receive(comparison, comparison.from_sources, source, Traffic::signature);
    }
    if (!group.tree.children.empty()) ++to_forward_;
  }
  start_transfers(comparison);
  return started_++;
}

// Only the receiver compares a transfer, since only the receiver would get wrong data.
void Comparisons::start_transfers(Comparison& comparison) {
  const TrackedCall& call = *comparison.call;
  const Members& members = comparison.group->members;
  const auto announce_to = [&](int peer) {
    Summary summary;
    summary.lowest.side = {members.ranks[members.self],
                           transfer_with(peer, Collective::send, call, members.size()), 0,
                           comparison.group->serial, call.graph};
    send(comparison, summary, peer, Traffic::transfer);
  };
  const auto expect = [&](int peer) {
    receive(comparison, comparison.from_senders, peer, Traffic::transfer).expected =
        transfer_with(peer, Collective::recv, call, members.size());
  };
  if (call.to != kNobody) announce_to(call.to);
  if (call.from != kNobody) expect(call.from);
  if (call.neighbors != nullptr) {
    for (const NeighborWork::Transfer& each : call.neighbors->transfers) {
      announce_to(each.member);
      expect(each.member);
    }
  }
  if (!has_pair_counts(call.collective)) return;
  // A count that is 0 on only one side shows in the sum of all members' balances, so pairs without
  // data need no message. A ring has no such sum.
  const bool all_pairs = comparison.group->tree.role == ComparisonTree::Role::ring;
  for (int peer = 0; peer < members.size(); ++peer) {
    if (all_pairs || call.input_slices(members.size()).count(peer) > 0) announce_to(peer);
    if (all_pairs || call.output_slices(members.size()).count(peer) > 0) expect(peer);
  }
}

bool Comparisons::latest_is_sent() { return latest_ == nullptr || have_finished(latest_->sent); }

void Comparisons::advance() {
  while (!awaiting_children_.empty() && have_finished(awaiting_children_.front().from_children)) {
    send_up(move_first(awaiting_children_, awaiting_sources_));
  }
  while (!awaiting_sources_.empty() && have_finished(awaiting_sources_.front().from_sources)) {
    decide(awaiting_sources_.front());
    move_first(awaiting_sources_, awaiting_transfers_);
  }
  while (!awaiting_transfers_.empty() && check_transfers(awaiting_transfers_.front()) &&
         have_finished(awaiting_transfers_.front().sent)) {
    Comparison& done = move_first(awaiting_transfers_, spare_);
    for (Messages* messages :
         {&done.from_children, &done.from_sources, &done.from_senders, &done.sent}) {
      spare_messages_.splice(spare_messages_.begin(), *messages);
    }
    ++passed_;
  }
}

void Comparisons::send_up(Comparison& comparison) {
  if (is_pairwise(comparison.call->collective)) return;
  for (const Message& message : comparison.from_children) comparison.summary.merge(message.summary);
  for (const int target : comparison.group->tree.targets) {
    send(comparison, comparison.summary, target, Traffic::signature);
  }
}

void Comparisons::decide(Comparison& comparison) {
  if (is_pairwise(comparison.call->collective)) return;
  const ComparisonTree& tree = comparison.group->tree;
  // A parent's result already includes this member.
  Summary all = comparison.summary;
  for (const Message& message : comparison.from_sources) {
    if (tree.role == ComparisonTree::Role::child) {
      all = message.summary;
    } else {
      all.merge(message.summary);
    }
  }
  for (const int child : tree.children) send(comparison, all, child, Traffic::signature);
  if (!tree.children.empty()) --to_forward_;

  if (all.lowest.hash != all.highest.hash) {
    const auto [first, second] =
        std::ranges::minmax(all.lowest.side, all.highest.side, {}, &CallMismatch::Side::rank);
    report(comparison, first, second);
  }
  if (all.balance == 0 || tree.role == ComparisonTree::Role::ring) return;
  check_transfers(comparison);
  fail(ErrorCode::mismatch,
       "{}: the ranks disagree on call {}: one sends another more or fewer elements than that "
       "one expects; MESHARD_CHECK=1 names the two",
       comparison.group->members.describe(*comparison.call, comparison.call->site),
       comparison.call->number);
}

/// Compares the transfers whose messages have arrived, and returns whether all have arrived.
bool Comparisons::check_transfers(Comparison& comparison) {
  const TrackedCall& call = *comparison.call;
  const Members& members = comparison.group->members;
  bool all_arrived = true;
  for (Message& message : comparison.from_senders) {
    if (!test(message.request)) {
      all_arrived = false;
      continue;
    }
    const CallMismatch::Side& sender = message.summary.lowest.side;
    const CallMismatch::Side own{members.ranks[members.self], message.expected, 0,
                                 comparison.group->serial, call.graph};
    const Signature& sent = sender.signature;
    if (is_pairwise(sent.collective) != is_pairwise(call.collective) ||
        sent.reduction != own.signature.reduction ||
        (sent.collective == Collective::neighbor_exchange) != (call.neighbors != nullptr) ||
        sent.input_dtype != own.signature.input_dtype || sender.group != own.group ||
        sender.graph != own.graph) {
      report(comparison, sender, own);
    }
    if (sent.count == own.signature.count) continue;
    if (is_pairwise(call.collective)) report(comparison, sender, own);
    throw prefixed(members.describe(call, call.site),
                   unequal_counts(sender.rank, sent.count, own.rank, own.signature.count));
  }
  return all_arrived;
}

void Comparisons::report(const Comparison& comparison, const CallMismatch::Side& first,
                         const CallMismatch::Side& second) {
  if (!mismatch_) {
    mismatch_ = {comparison.group->members.describe(*comparison.call, comparison.call->site),
                 CallMismatch(comparison.call->number, first, second)};
  }
  throw prefixed(mismatch_->call, mismatch_->disagreement);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void Comparisons::cancel() noexcept {
  const auto dropped = std::make_shared<std::list<Comparison>>();
  for (auto* stage : {&awaiting_children_, &awaiting_sources_, &awaiting_transfers_})
    dropped->splice(dropped->end(), *stage);
  latest_ = nullptr;
  for (Comparison& each : *dropped) {
    Endpoint& endpoint = each.group->channel.endpoint();
    for (Messages* messages :
         {&each.from_children, &each.from_sources, &each.from_senders, &each.sent}) {
      for (Message& message : *messages)
        endpoint.abandon(message.request, /*receives=*/messages != &each.sent, dropped);
    }
  }
}

bool Comparisons::have_finished(Messages& messages) {
  return std::ranges::all_of(messages, [](Message& message) { return test(message.request); });
}

Comparisons::Message& Comparisons::add_message(Messages& messages) {
  if (spare_messages_.empty()) spare_messages_.emplace_back();
  return move_first(spare_messages_, messages);
}

void Comparisons::send(Comparison& comparison, const Summary& summary, int peer, Traffic kind) {
  Message& message = add_message(comparison.sent);
  message.summary = summary;
  comparison.group->channel.send(kind, &message.summary, sizeof(Summary), peer, message.request);
}

Comparisons::Message& Comparisons::receive(const Comparison& comparison, Messages& messages,
                                           int peer, Traffic kind) {
  Message& message = add_message(messages);
  comparison.group->channel.receive(kind, &message.summary, sizeof(Summary), peer, message.request);
  return message;
}

}  // namespace meshard::detail
