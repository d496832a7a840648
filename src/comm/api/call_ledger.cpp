#include "comm/api/call_ledger.hpp"

#include <algorithm>

#include "comm/api/group_connection.hpp"
#include "core/arithmetic.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kRetiredGroupsNamed = 32;

/// The summaries of some of a group's members, added up.
struct GroupTotal {
  int missing = 0;  ///< The members that are not in it.
  int size = 0;
  /// A number of collectives, and a rank that has made so many.
  std::pair<std::uint64_t, int> fewest;
  std::pair<std::uint64_t, int> most;
  std::uint64_t balance = 0;
  std::string label;

  [[nodiscard]] bool calls_differ() const { return fewest.first != most.first; }
};
using Totals = std::map<std::uint64_t, GroupTotal>;

/// Drops a group once all its members are in and agree, so that the messages stay short.
void add_total(Totals& totals, std::uint64_t group, const GroupTotal& part) {
  const auto [entry, is_new] = totals.emplace(group, part);
  GroupTotal& total = entry->second;
  if (!is_new) {
    total.missing -= part.size - part.missing;
    total.fewest = std::min(total.fewest, part.fewest);
    total.most = std::max(total.most, part.most);
    total.balance += part.balance;
  }
  if (total.missing == 0 && !total.calls_differ() && total.balance == 0) totals.erase(entry);
}

std::string encode_totals(const Totals& totals) {
  ByteWriter out;
  for (const auto& [group, total] : totals) {
    out.put(group).put(total.missing).put(total.size).put(total.balance);
    out.put(total.fewest.first)
        .put(total.fewest.second)
        .put(total.most.first)
        .put(total.most.second);
    out.text(total.label);
  }
  return std::move(out.bytes);
}

Totals add_encoded(Totals totals, std::string_view encoded) {
  for (ByteReader in(encoded); !in.at_end();) {
    std::uint64_t group = 0;
    GroupTotal part;
    in.get(group);
    in.get(part.missing);
    in.get(part.size);
    in.get(part.balance);
    for (auto* extreme : {&part.fewest, &part.most}) {
      in.get(extreme->first);
      in.get(extreme->second);
    }
    part.label = in.text();
    add_total(totals, group, part);
  }
  return totals;
}

std::string describe_fault(const Totals& totals, bool calls_differ) {
  constexpr std::string_view kLostMessage =
      "a message was not received, or not with the count and dtype that it was sent with, in";
  for (const auto& [group, total] : totals) {
    if (total.calls_differ()) {
      const auto [first, second] = std::minmax(total.fewest.second, total.most.second);
      return fmt::format("ranks {} and {} made different calls in {}", first, second, total.label);
    }
    if (total.missing == 0) return fmt::format("{} {}", kLostMessage, total.label);
  }
  return fmt::format("{} a group that has been dropped",
                     calls_differ ? "the ranks made different calls in" : kLostMessage);
}

std::optional<std::uint64_t> cancelled_receives(const GroupConnection& group) {
  const std::unique_ptr<Backend>& host = group.on(Device::host).backend;
  return host ? host->cancelled_receives() : std::nullopt;
}

/// Cancelling a receive ends its group, but is no failure of the context.
const Error* lasting_failure(const GroupConnection& group) {
  return cancelled_receives(group) ? nullptr : group.failure();
}

}  // namespace

CallLedger::Summary CallLedger::Summary::of(const GroupConnection& connection) {
  const Members& members = *connection.members;
  return {.group = mix(mix(0, connection.channel->serial()), members.ranks[0]),
          .member = members.self,
          .size = members.size(),
          .rank = members.ranks[members.self],
          .collectives = connection.on(Device::host).collectives,
          .last_call = connection.on(Device::host).backend->uncompared_call(),
          .balance = connection.balance + connection.on(Device::host).backend->late_balance() -
                     cancelled_receives(connection).value_or(0),
          .label = members.describe()};
}

void CallLedger::Summary::add_to(std::vector<std::uint64_t>& checksums) const {
  // Each member adds its own term and subtracts the next member's. The terms cancel around the ring
  // if all members have made the same number of collectives, and the same last one.
  const auto term = [&](int of_member) {
    return mix(mix(mix(mix(group, of_member), collectives), last_call), 0);
  };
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
    group.on(Device::host).backend->compare_calls(may_call_mpi);
  } catch (const Error& error) {
    found = watchdog_.with_record(
        prefixed(group.members->describe(), watchdog_.with_source_names(error, may_call_mpi)));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void CallLedger::retire(GroupConnection& group) noexcept {
  const std::lock_guard lock(mutex_);
  const bool was_added = live_.erase(&group) > 0;
  if (is_closed_) return;
  std::optional<Error> found;
  if (const Error* cause = lasting_failure(group)) found = *cause;
  if (group.failure() == nullptr && was_added)
    compare_late_headers(group, /*may_call_mpi=*/false, found);
  if (found || group.failure() != nullptr) group.channel->retire_tags();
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
    if (lasting_failure(*group) != nullptr &&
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
    if (group && group->failure() == nullptr)
      compare_late_headers(*group, /*may_call_mpi=*/true, found);
    if (found) record_failure(*found);
  }

  checksums = everyone.all_reduce_sum(kEndingTheContext, checksums);
  if (checksums[0] == 0 && checksums[1] == 0) return;
  Totals own;
  for (const Summary& each : summaries) {
    add_total(own, each.group,
              {.missing = each.size - 1,
               .size = each.size,
               .fewest = {each.collectives, each.rank},
               .most = {each.collectives, each.rank},
               .balance = each.balance,
               .label = each.label});
  }
  const std::string all =
      everyone.all_reduce(kEndingTheContext, "totals", encode_totals(own),
                          [](std::string& left, std::string_view right) {
                            left = encode_totals(add_encoded(add_encoded({}, left), right));
                          });
  const std::string fault = describe_fault(add_encoded({}, all), checksums[0] != 0);
  record_failure(watchdog_.with_record(
      {ErrorCode::mismatch,
       fault +
           ", so its results cannot be trusted; MESHARD_FLIGHT_RECORD keeps each rank's calls"}));
}

void CallLedger::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

}  // namespace meshard::detail
