#include "comm/diagnostics/hang_probe.hpp"

#include <cmath>

namespace meshard::detail {

void HangProbe::open(const std::shared_ptr<Endpoint>& endpoint, int tag) {
  channel_.open(endpoint, tag);
  rank_ = endpoint->rank();
  size_ = endpoint->size();
  for (const int partner : gossip_partners(rank_, size_)) version_sent_[partner] = version_;
}

// The listener thread of a rank that is outside meshard polls ten times a second, and MPI may first
// have to connect to that rank.
Seconds HangProbe::window() const { return Seconds(0.7 + (0.1 * std::log2(size_))); }

bool HangProbe::is_active() const { return joined_ && Clock::now() - *joined_ < 2 * window(); }

// Ranks that time out soon after one another share an epoch, because the first of them may have
// exited and would not answer a second probe.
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

void HangProbe::merge_report(const StatusReport& received) {
  if (received.epoch() > report_.epoch()) join(received.epoch());
  if (received.epoch() < report_.epoch() || !report_.merge(received)) return;
  ++version_;
  // The sender does not know that this epoch is stale. If it has a question, it repeats the
  // question in the new epoch.
  if (is_stale()) join(report_.epoch() + 1);
}

bool HangProbe::poll() {
  if (!channel_.is_open()) return false;
  for (const std::string& message : channel_.receive()) merge_report(StatusReport::decode(message));

  const bool answers = version_answered_ != version_ && report_.answer(rank_, size_, recorder_);
  if (answers) ++version_;
  version_answered_ = version_;
  send_to_partners();
  return answers && !std::exchange(has_answered_, true);
}

void HangProbe::send_to_partners() {
  // Among few ranks, each change is sent at once, because this rank may exit as soon as it has all
  // answers. Among many, a partner gets the next report only when it has received the last.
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
