#include "comm/algorithms/host/message_matching.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

bool fits(const MessageMatching::Receive& receive, int source, const Signature& message) {
  return (receive.from == source || receive.from == kAnySource) &&
         (receive.tag == message.root || receive.tag == kAnyTag);
}

std::size_t charge_for(const Signature& message) {
  return (message.count * size_of(message.input_dtype)) + (2 * sizeof(MessageMatching::Unexpected));
}

}  // namespace

std::uint64_t MessageMatching::post(const Call& call) {
  Receive& receive = posted_.emplace_back(
      Receive{++last_id_, call.from, call.from_tag, call.collective == Collective::probe});
  for (Unexpected& each : unexpected_) {
    if (each.is_matched || !fits(receive, each.source, each.signature)) continue;
    receive.source = each.source;
    receive.message = each.signature;
    receive.unexpected = &each;
    each.is_matched = !receive.is_probe;
    break;
  }
  return receive.id;
}

MessageMatching::Receive& MessageMatching::find(std::uint64_t id) {
  return *std::ranges::lower_bound(posted_, id, {}, &Receive::id);
}

void MessageMatching::remove(std::uint64_t id) {
  const auto receive = std::ranges::lower_bound(posted_, id, {}, &Receive::id);
  if (receive->unexpected != nullptr && !receive->is_probe) {
    unexpected_bytes_ -= charge_for(receive->message);
    kept_from_[receive->source] -= charge_for(receive->message);
    is_full_ = false;
    unexpected_.erase(std::ranges::find_if(
        unexpected_, [&](const Unexpected& each) { return &each == receive->unexpected; }));
  }
  posted_.erase(receive);
}

const MessageMatching::Receive* MessageMatching::offer(int source, const Signature& message) {
  for (Receive& receive : posted_) {
    if (receive.is_matched() || !fits(receive, source, message)) continue;
    receive.source = source;
    receive.message = message;
    return &receive;
  }
  return nullptr;
}

bool MessageMatching::may_keep(int source, const Signature& message, bool for_any_source) {
  // So that the long messages of some senders cannot hide what lies behind a short one of another.
  constexpr std::size_t kAlwaysKept = std::size_t{64} << 10;
  const std::size_t counted = for_any_source ? unexpected_bytes_ : kept_from_[source];
  is_full_ = counted > 0 && counted + charge_for(message) > kMostUnexpectedBytes &&
             kept_from_[source] + charge_for(message) > kAlwaysKept;
  return !is_full_;
}

MessageMatching::Unexpected& MessageMatching::keep(int source, const Signature& message) {
  const std::size_t bytes = message.count * size_of(message.input_dtype);
  try {
    unexpected_.push_back({source, message, std::vector<std::byte>(bytes)});
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::out_of_memory,
         "there is no memory to keep a message of {} with the tag {} from rank {}",
         describe_bytes(bytes), message.root, members_.ranks[source]);
  }
  unexpected_bytes_ += charge_for(message);
  kept_from_[source] += charge_for(message);
  return unexpected_.back();
}

std::string MessageMatching::describe_unexpected() const {
  const auto first = std::ranges::find(unexpected_, false, &Unexpected::is_matched);
  std::vector<std::string> parts;
  if (first != unexpected_.end()) {
    parts.push_back(
        fmt::format("rank {} has sent a message with the tag {}, which no receive has asked for",
                    members_.ranks[first->source], first->signature.root));
  }
  if (is_full_) {
    parts.push_back(
        fmt::format("the messages that it must pass over take more than {}, so post the receives "
                    "for those first",
                    describe_bytes(kMostUnexpectedBytes)));
  }
  return join(parts, "; ");
}

}  // namespace meshard::detail
