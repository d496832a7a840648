#include "comm/algorithms/intra_node/rounds.hpp"

#include <utility>

#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {

Rounds::Rounds(std::unique_ptr<NodeChannel> channel, const Members& members, int spins)
    : channel_(std::move(channel)),
      members_(members),
      self_(members.local_index),
      size_(static_cast<int>(members.local_members().size())),
      spins_(channel_->shares_memory() ? spins : 0),
      lead_(channel_->lead()),
      peers_(size_) {}

void Rounds::post(NodeChannel::Pattern pattern, MessageHeader::Form form, std::size_t bytes,
                  DType dtype) {
  channel_->post({.signature = call_.signature,
                  .bytes = static_cast<std::uint32_t>(bytes),
                  .form = form,
                  .dtype = dtype},
                 pattern);
  peers_[self_].seen = ++round_;
  recent_[round_ % recent_.size()] = call_;
}

Awaiter Rounds::sent() {
  if (lead_ == 0) return all();
  // Check the peers' previous round now, while this rank's message travels, so that the next `room`
  // need not.
  await(0, size_, round_ - 1);
  spins_left_ = 0;
  is_met();
  return await(0, 0, 0);
}

void Rounds::catch_up() {
  for (int peer = 0; peer < size_; ++peer) has_posted(peer, round_);
}

bool Rounds::is_met() {
  if (awaited_.round <= seen_of_all_) return true;
  for (; awaited_.first < awaited_.end; ++awaited_.first) {
    for (; !has_posted(awaited_.first, awaited_.round); --spins_left_) {
      if (spins_left_ == 0) return false;
    }
  }
  if (awaited_.all) seen_of_all_ = awaited_.round;
  return true;
}

std::vector<int> Rounds::missing_ranks() {
  std::vector<int> ranks;
  for (int peer = awaited_.first; peer < awaited_.end; ++peer) {
    if (!has_posted(peer, awaited_.round)) ranks.push_back(members_.rank_of_local(peer));
  }
  return ranks;
}

bool Rounds::has_posted(int peer, std::uint64_t round) {
  for (Peer& state = peers_[peer]; state.seen < round; ++state.seen) {
    const MessageHeader* header = channel_->header_from(peer, state.seen + 1);
    if (header == nullptr) return false;
    state.header = header;
    if (!header->signature.matches(recent_[(state.seen + 1) % recent_.size()].signature)) {
      report_difference(peer, state.seen + 1);
    }
  }
  return true;
}

// Where possible, the error quotes the node's first member in place of this rank, so that all
// members name the same two ranks.
void Rounds::report_difference(int peer, std::uint64_t round) const {
  const RoundCall& own = recent_[round % recent_.size()];
  const bool use_first_member = self_ != 0 && peers_[0].seen == round;
  std::pair ours(use_first_member ? 0 : self_,
                 use_first_member ? header_from(0).signature : own.signature);
  std::pair theirs(peer, header_from(peer).signature);
  if (theirs.first < ours.first) std::swap(ours, theirs);
  report_mismatch(own.number, members_.rank_of_local(ours.first), ours.second,
                  members_.rank_of_local(theirs.first), theirs.second);
}

}  // namespace meshard::detail
