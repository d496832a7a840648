#include "comm/watch/roll_call.hpp"

#include <cmath>

#include "comm/mpi/check.hpp"

namespace meshard::detail {

void RollCall::open(MPI_Comm comm, int tag) {
  post_.open(comm, tag);
  rank_ = rank_in(comm);
  size_ = ranks_in(comm);
  for (const int partner : gossip_partners(rank_, size_)) version_sent_[partner] = version_;
}

// A rank outside the library looks ten times a second, and may first have to connect.
Seconds RollCall::window() const { return Seconds(0.7 + (0.1 * std::log2(size_))); }

bool RollCall::is_lively() const { return joined_ && Clock::now() - *joined_ < 2 * window(); }

// Ranks that time out one after another share a roll, since the first may not answer again.
bool RollCall::is_stale() const { return !joined_ || Clock::now() - *joined_ > 5 * window(); }

void RollCall::join(std::uint64_t epoch) {
  roll_ = Roll(epoch);
  joined_ = Clock::now();
  has_answered_ = false;
  ++version_;
}

void RollCall::ask(const Fact& question) {
  if (is_stale()) join(roll_.epoch() + 1);
  if (roll_.add(question, RankSet::only(rank_))) ++version_;
}

void RollCall::take_in(const Roll& news) {
  if (news.epoch() > roll_.epoch()) join(news.epoch());
  if (news.epoch() < roll_.epoch() || !roll_.merge(news)) return;
  ++version_;
  // The sender has missed that this roll is old. If it is asking, it asks again in the new one.
  if (is_stale()) join(roll_.epoch() + 1);
}

bool RollCall::look(bool speak) {
  if (!post_.is_open()) return false;
  for (const std::string& letter : post_.receive()) take_in(Roll::decode(letter));
  if (!speak) return false;
  const bool answers = version_answered_ != version_ && roll_.answer(rank_, size_, recorder_);
  if (answers) ++version_;
  version_answered_ = version_;
  pass_on();
  return answers && !std::exchange(has_answered_, true);
}

void RollCall::pass_on() {
  // Among few ranks each change goes out at once, since this one may leave as soon as it has heard
  // all. Among many, a partner gets the next letter when it has picked up the last.
  const bool hears_all_directly = std::ssize(version_sent_) == size_ - 1;
  Post::Letter letter;
  for (auto& [partner, version] : version_sent_) {
    if (version == version_ || (!hears_all_directly && post_.awaits_pickup(partner))) continue;
    if (!letter) letter = std::make_shared<const std::string>(roll_.encode());
    post_.send(partner, letter);
    version = version_;
  }
}

}  // namespace meshard::detail
