#include "comm/api/group_factory.hpp"

#include "comm/algorithms/host/host_backend.hpp"
#include "core/arithmetic.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingAGroup = "making a group";

/// Describes a list of ranks. Different lists give different texts, and a long list a short one.
std::string describe_list(const std::vector<int>& ranks) {
  constexpr std::size_t kMostListed = 16;
  if (ranks.size() <= kMostListed) return fmt::format(" of the ranks [{}]", join(ranks));
  std::uint64_t hash = 0;
  for (const int rank : ranks) hash = mix(hash, rank);
  return fmt::format(" of {}, in the order with the hash {:x}", describe_ranks(ranks), hash);
}

}  // namespace

std::shared_ptr<GroupConnection> GroupFactory::connect(Description group) {
  rank_.check_running();
  const SetupLock setting_up = rank_.lock_setup();
  if (failure_) throw suffixed(*failure_, "since that failure, this context can make no group");
  // The receives of dropped groups must be cancelled before their tags are used again.
  endpoint_->reap();
  const auto members =
      std::make_shared<const Members>(group.name, std::move(group.ranks), rank_.topology());
  const std::optional<std::uint64_t> serial = agree_on_group(*members, group);
  if (!serial) return nullptr;

  const std::uint64_t id = group.family != 0 ? group.family : mix(fingerprint(group.name), *serial);
  auto connection = std::make_shared<GroupConnection>(
      rank_.services(), rank_.ledger(), members,
      std::make_shared<GroupChannel>(endpoint_, tags_, *serial, members->ranks),
      rank_.watchdog().recorder().make_scope(id, members->describe(), members->ranks,
                                             group.timeout));
  const GroupServices services{*members, connection->channel, connection->bootstrap,
                               connection->waits, connection};
  connection->on(Device::host).backend = std::make_unique<HostBackend>(host_, services);
  if (GpuContext* gpu = rank_.gpu())
    connection->on(Device::cuda).backend = gpu->make_backend(services);
  rank_.ledger().add(connection);
  return connection;
}

// Returns the new group's serial number, or nothing if the members reuse a group. They have no MPI
// tags of their own yet, so they vote on the context's tags.
std::optional<std::uint64_t> GroupFactory::agree_on_group(const Members& members,
                                                          const Description& group) {
  const std::string list = describe_list(members.ranks);
  const GroupChannel channel(endpoint_, tags_, 0, members.ranks);
  const SetupWaits waits(rank_.engine(), rank_.watchdog(),
                         rank_.watchdog().recorder().make_scope(
                             fingerprint(list), members.describe(), members.ranks, group.timeout));
  Bootstrap bootstrap(channel, waits, list);
  try {
    const std::uint64_t name = fingerprint(members.name);
    const std::vector<std::uint64_t> least =
        bootstrap.all_reduce_min(kMakingAGroup, {name, ~name, group.reusable, ~group.reusable});
    if (least[0] != ~least[1]) bootstrap.agree(kMakingAGroup, "the name " + members.name);
    std::optional<std::uint64_t> serial;
    if (group.reusable == 0 || least[2] != ~least[3]) serial = agree_on_serial(bootstrap, members);
    rank_.watchdog().recorder().end_scope(waits.scope());
    return serial;
  } catch (const Error& error) {
    if (bootstrap.failure() != nullptr) rank_.ledger().record_failure(failure_.emplace(error));
    throw;
  }
}

// Each member proposes the first serial number whose tags it has free, until all propose the same.
std::uint64_t GroupFactory::agree_on_serial(Bootstrap& bootstrap, const Members& members) const {
  constexpr std::uint64_t kNone = UINT64_MAX;
  std::uint64_t first = 0;
  for (std::uint64_t highest = 0; highest != kNone && highest - first <= tags_->capacity();) {
    const std::uint64_t own = tags_->first_free(highest).value_or(kNone);
    const std::vector<std::uint64_t> least = bootstrap.all_reduce_min(kMakingAGroup, {own, ~own});
    highest = ~least[1];
    if (highest == least[0] && highest != kNone) return highest;
    if (first == 0) first = highest;
  }
  fail(ErrorCode::out_of_memory,
       "cannot make {}: its ranks have no MPI tags left in common, since this MPI has tags for {} "
       "groups at once; drop the groups that are no longer needed",
       members.describe(), tags_->capacity());
}

}  // namespace meshard::detail
