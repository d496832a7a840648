#include "comm/diagnostics/hang_probe.hpp"

#include <cmath>

namespace meshard::detail {

void HangProbe::open(const std::shared_ptr<Endpoint>& endpoint, int tag) {
  channel_.open(endpoint, tag);
  rank_ = endpoint->rank();
  size_ = endpoint->size();
  for (const int partner : gossip_partners(rank_, size_)) version_sent_[partner] = version_;
}

// A rank outside the library looks ten times a second, and may first have to connect.
Seconds HangProbe::window() const { return Seconds(0.7 + (0.1 * std::log2(size_))); }

bool HangProbe::is_active() const { return joined_ && Clock::now() - *joined_ < 2 * window(); }

// Ranks that time out one after another share a roll, since the first may not answer again.
bool HangProbe::is_stale() const { return !joined_ || Clock::now() - *joined_ > 5 * window(); }

void HangProbe::join(std::uint64_t epoch) {
  report_ = StatusReport(epoch);
  joined_ = Clock::now();
  has_answered_ = false;
  ++version_;
}

void HangProbe::ask(const Fact& question) {
  if (is_stale()) join(report_.epoch() + 1);
  if (report_.add(question, RankSet::only(rank_))) ++version_;
}

void HangProbe::take_in(const StatusReport& news) {
  if (news.epoch() > report_.epoch()) join(news.epoch());
  if (news.epoch() < report_.epoch() || !report_.merge(news)) return;
  ++version_;
  // The sender has missed that this roll is old. If it is asking, it asks again in the new one.
  if (is_stale()) join(report_.epoch() + 1);
}

bool HangProbe::look() {
  if (!channel_.is_open()) return false;
  for (const std::string& message : channel_.receive()) take_in(StatusReport::decode(message));

  const bool answers = version_answered_ != version_ && report_.answer(rank_, size_, recorder_);
  if (answers) ++version_;
  version_answered_ = version_;
  pass_on();
  return answers && !std::exchange(has_answered_, true);
}

void HangProbe::pass_on() {
  // Among few ranks each change goes out at once, since this one may leave as soon as it has heard
  // all. Among many, a partner gets the next letter when it has picked up the last.
  const bool hears_all_directly = std::ssize(version_sent_) == size_ - 1;
  ControlChannel::Message message;
  for (auto& [partner, version] : version_sent_) {
    if (version == version_ || (!hears_all_directly && channel_.has_unreceived(partner))) continue;
    if (!message) message = std::make_shared<const std::string>(report_.encode());
    channel_.send(partner, message);
    version = version_;
  }
}

}  // namespace meshard::detail
