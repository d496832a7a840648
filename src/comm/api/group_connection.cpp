#include "comm/api/group_connection.hpp"

#include "comm/api/call_ledger.hpp"
#include "comm/diagnostics/launch_check.hpp"

namespace meshard::detail {

GroupConnection::GroupConnection(const RankServices& rank, CallLedger& context_ledger,
                                 std::shared_ptr<const Members> group_members,
                                 std::shared_ptr<GroupChannel> group_channel,
                                 std::shared_ptr<Scope> group_scope)
    : services(rank),
      ledger(context_ledger),
      members(std::move(group_members)),
      channel(std::move(group_channel)),
      scope(std::move(group_scope)),
      waits(*rank.engine, rank.watchdog, scope),
      bootstrap(*channel, waits) {}

GroupConnection::~GroupConnection() { ledger.retire(*this); }

const Error* GroupConnection::failure() const {
  for (const OnDevice& each : devices) {
    if (const Error* cause = each.backend ? each.backend->failure() : nullptr) return cause;
  }
  return check_has_failed_ && failed_check_ ? &*failed_check_ : bootstrap.failure();
}

void GroupConnection::launch_on_gpu(std::span<const TrackedCall> calls, DeviceStream& stream) {
  Watchdog& watchdog = services.watchdog;
  const TrackedCall& first = calls.front();
  try {
    if (services.settings.check) compare_before_launch(calls, *members, bootstrap);
  } catch (const Error& error) {
    const Error cause = prefixed(members->describe(first, first.site),
                                 watchdog.with_source_names(error, /*may_call_mpi=*/true));
    for (const TrackedCall& call : calls) watchdog.recorder().give_up(*call.record);
    const Error& reported = failed_check_.emplace(watchdog.with_record(cause));
    check_has_failed_ = true;
    throw Error(reported);
  }
  const Profiled range(watchdog.trace(), name_of(first.collective), scope->label);
  on(Device::cuda).backend->launch(calls, stream);
}

}  // namespace meshard::detail
