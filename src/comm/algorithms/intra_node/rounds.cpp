#include "comm/algorithms/intra_node/rounds.hpp"

#include <utility>

#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {

Rounds::Rounds(NodeChannel& channel, const Members& members, int spins)
    : channel_(channel),
      members_(members),
      self_(members.local_index),
      size_(static_cast<int>(members.local_members().size())),
      spins_(spins),
      has_tree_(channel.layout().has_tree),
      seen_(size_) {}

void Rounds::post(MessageHeader::Form form, std::size_t bytes, DType dtype) {
  channel_.post({.signature = call_.signature,
                 .bytes = static_cast<std::uint32_t>(bytes),
                 .form = form,
                 .dtype = dtype});
  seen_[self_] = ++round_;
  recent_[round_ % recent_.size()] = call_;
}

Awaiter Rounds::sent() {
  // The next `room` asks for the older of these rounds, and the one after it for the newer. Neither
  // this call nor those then wait for a cache line.
  have_all_posted(round_ - std::min(round_, NodeChannel::kLead));
  for (int peer = 0; peer < size_ && !has_tree_; ++peer)
    __builtin_prefetch(&channel_.posted_header(peer, round_ - 1));
  return await(kEveryone, 0);
}

Coroutine Rounds::barrier() {
  co_await room();
  post_nothing();
  co_await all();
}

MessageHeader::Form Rounds::forms() const {
  if (has_tree_) return summary_forms_;
  MessageHeader::Form forms = MessageHeader::kNothing;
  for (int peer = 0; peer < size_; ++peer) forms |= header_from(peer).form;
  return forms;
}

std::optional<int> Rounds::first_to_differ() const {
  if (has_tree_ && (summary_forms_ & MessageHeader::kDiffers) == 0) return std::nullopt;
  for (int peer = 1; peer < size_; ++peer) {
    if (!header_from(peer).signature.matches(header_from(0).signature)) return peer;
  }
  return std::nullopt;
}

void Rounds::catch_up() {
  have_all_posted(round_);
  for (int peer = 0; peer < size_; ++peer) has_posted(peer, round_);
}

bool Rounds::is_met() {
  if (awaited_.round <= seen_of_all_) return true;
  for (;; --spins_left_) {
    for (int peer = 0; awaited_.bytes > kCacheLine / 2 && peer < size_; ++peer) {
      if (seen_[peer] < awaited_.round && (awaited_.peer == kEveryone || awaited_.peer == peer))
        prefetch(channel_.inbox(peer, awaited_.bytes, NodeChannel::Senders::any), awaited_.bytes);
    }
    if (awaited_.peer == kEveryone ? have_all_posted(awaited_.round)
                                   : has_posted(awaited_.peer, awaited_.round)) {
      return true;
    }
    if (spins_left_ == 0) return false;
  }
}

void Rounds::sleep() {
  if (awaited_.peer == kEveryone && has_tree_) {
    channel_.sleep_until_summary(seen_of_all_ + 1);
    return;
  }
  int peer = std::max(awaited_.peer, 0);
  while (seen_[peer] >= awaited_.round) ++peer;
  channel_.sleep_until_posted(peer, seen_[peer] + 1);
}

std::vector<int> Rounds::missing_ranks() {
  std::vector<int> ranks;
  for (int peer = 0; peer < size_; ++peer) {
    if ((awaited_.peer == kEveryone || awaited_.peer == peer) && !has_posted(peer, awaited_.round))
      ranks.push_back(members_.rank_of_local(peer));
  }
  return ranks;
}

bool Rounds::has_posted(int peer, std::uint64_t round) {
  std::uint64_t& seen = seen_[peer];
  for (seen = std::max(seen, seen_of_all_); seen < round; ++seen) {
    const MessageHeader* header = channel_.header_from(peer, seen + 1);
    if (header == nullptr) return false;
    const RoundCall& own = call_in(seen + 1);
    if (!header->signature.matches(own.signature) && own.compares)
      report_difference(peer, seen + 1);
  }
  return true;
}

bool Rounds::have_all_posted(std::uint64_t round) {
  if (!has_tree_) {
    for (int peer = 0; peer < size_; ++peer) {
      if (seen_[peer] < round && !has_posted(peer, round)) return false;
    }
    seen_of_all_ = std::max(seen_of_all_, round);
    return true;
  }
  for (; seen_of_all_ < round; ++seen_of_all_) {
    const MessageHeader* summary = channel_.summary_of(seen_of_all_ + 1);
    if (summary == nullptr) return false;
    summary_forms_ = summary->form;
    // The peers' own headers say who differs.
    for (int peer = 0; (summary->form & MessageHeader::kDiffers) != 0 && peer < size_; ++peer)
      has_posted(peer, seen_of_all_ + 1);
  }
  return true;
}

// Where possible, the error quotes the node's first member in place of this rank, so that all
// members name the same two ranks.
void Rounds::report_difference(int peer, std::uint64_t round) const {
  const int reference = seen_[0] >= round ? 0 : self_;
  const auto [first, second] = std::minmax(reference, peer);
  report_mismatch(call_in(round).number, members_.rank_of_local(first),
                  channel_.posted_header(first, round).signature, members_.rank_of_local(second),
                  channel_.posted_header(second, round).signature);
}

}  // namespace meshard::detail
