#include "comm/api/call_ledger.hpp"

#include <algorithm>

#include "comm/api/group_connection.hpp"
#include "core/arithmetic.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kRetiredGroupsNamed = 32;

std::string describe_different_calls(std::string_view ranks, std::string_view group) {
  return fmt::format("{} made different calls in {}", ranks, group);
}

std::string describe_lost_message(std::string_view group) {
  return fmt::format(
      "a message was not received, or not with the count and dtype that it was sent with, in {}",
      group);
}

}  // namespace

CallLedger::Summary CallLedger::Summary::of(const GroupConnection& connection) {
  const Members& members = *connection.members;
  return {.group = mix(mix(0, connection.channel->serial()), members.ranks[0]),
          .member = members.self,
          .size = members.size(),
          .rank = members.ranks[members.self],
          .collectives = connection.on(Device::host).collectives,
          .balance = connection.balance,
          .label = members.describe()};
}

void CallLedger::Summary::add_to(std::vector<std::uint64_t>& checksums) const {
  // Each member adds its own term and subtracts the next member's. The terms cancel around the ring
  // if all members have made the same number of collectives.
  const auto term = [&](int of_member) { return mix(mix(mix(group, of_member), collectives), 0); };
  checksums[0] += term(member) - term((member + 1) % size);
  // The odd factor keeps a send in one group from cancelling a receive in another.
  checksums[1] += balance * (group | 1);
}

void CallLedger::add(const std::shared_ptr<GroupConnection>& group) {
  const std::lock_guard lock(mutex_);
  live_.emplace(group.get(), group);
}

void CallLedger::compare_late_headers(GroupConnection& group, bool may_call_mpi,
                                      std::optional<Error>& found) {
  try {
    group.on(Device::host).backend->compare_calls();
  } catch (const Error& error) {
    found = watchdog_.with_record(
        prefixed(group.members->describe(), watchdog_.with_sources(error, may_call_mpi)));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void CallLedger::retire(GroupConnection& group) noexcept {
  const std::lock_guard lock(mutex_);
  const bool was_added = live_.erase(&group) > 0;
  if (is_closed_) return;
  std::optional<Error> found;
  if (const Error* cause = group.failure()) found = *cause;
  if (!found && was_added) compare_late_headers(group, /*may_call_mpi=*/false, found);
  if (found) group.channel->keep_tags_for_good();
  if (!failure_) failure_ = found;
  if (!was_added) return;
  recently_retired_.emplace_back(Summary::of(group)).add_to(retired_checksums_);
  if (recently_retired_.size() > kRetiredGroupsNamed) recently_retired_.pop_front();
}

void CallLedger::record_failure(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
}

std::optional<Error> CallLedger::failure() const {
  const std::lock_guard lock(mutex_);
  if (failure_) return failure_;
  const GroupConnection* oldest = nullptr;
  for (const auto& [group, handle] : live_) {
    if (group->failure() != nullptr &&
        (oldest == nullptr || group->channel->serial() < oldest->channel->serial()))
      oldest = group;
  }
  return oldest != nullptr ? std::optional(*oldest->failure()) : std::nullopt;
}

void CallLedger::compare_calls(Bootstrap& everyone) {
  std::vector<std::shared_ptr<GroupConnection>> groups;
  std::unique_lock lock(mutex_);
  std::vector<Summary> summaries(recently_retired_.begin(), recently_retired_.end());
  std::vector<std::uint64_t> checksums = retired_checksums_;
  for (const auto& [group, handle] : live_) {
    summaries.emplace_back(Summary::of(*group)).add_to(checksums);
    groups.push_back(handle.lock());
  }
  lock.unlock();
  for (const std::shared_ptr<GroupConnection>& group : groups) {
    std::optional<Error> found;
    if (group) compare_late_headers(*group, /*may_call_mpi=*/true, found);
    if (found) record_failure(*found);
  }

  checksums = everyone.all_reduce_sum(kEndingTheContext, checksums);
  if (checksums[0] == 0 && checksums[1] == 0) return;
  ByteWriter out;
  for (const Summary& each : summaries)
    out.put(each.group)
        .put(each.size)
        .put(each.rank)
        .put(each.collectives)
        .put(each.balance)
        .text(each.label);
  const std::string fault =
      describe_fault(everyone.all_gather_texts(kEndingTheContext, out.bytes), checksums[0] != 0);
  record_failure(watchdog_.with_record(
      {ErrorCode::mismatch,
       fault +
           ", so its results cannot be trusted; MESHARD_FLIGHT_RECORD keeps each rank's calls"}));
}

std::string CallLedger::describe_fault(const std::vector<std::string>& encoded_by_rank,
                                       bool calls_differ) {
  std::map<std::uint64_t, std::vector<Summary>> by_group;
  for (const std::string& encoded : encoded_by_rank) {
    for (ByteReader in(encoded); !in.at_end();) {
      Summary each;
      in.get(each.group);
      in.get(each.size);
      in.get(each.rank);
      in.get(each.collectives);
      in.get(each.balance);
      each.label = in.text();
      by_group[each.group].push_back(std::move(each));
    }
  }
  for (const auto& [group, parts] : by_group) {
    const Summary& first = parts.front();
    std::uint64_t balance = 0;
    for (const Summary& part : parts) {
      balance += part.balance;
      if (part.collectives != first.collectives)
        return describe_different_calls(fmt::format("ranks {} and {}", first.rank, part.rank),
                                        first.label);
    }
    if (std::ssize(parts) == first.size && balance != 0) return describe_lost_message(first.label);
  }
  constexpr std::string_view kUnknown = "a group that has been dropped";
  return calls_differ ? describe_different_calls("the ranks", kUnknown)
                      : describe_lost_message(kUnknown);
}

void CallLedger::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

}  // namespace meshard::detail
