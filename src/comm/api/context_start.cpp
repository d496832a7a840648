// How a context starts.

#include <algorithm>

#include "comm/api/context_state.hpp"
#include "comm/bootstrap/communicators.hpp"
#include "comm/bootstrap/discover_topology.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/bootstrap/probe_network.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kReadingSettings = "reading the settings";

}  // namespace

std::shared_ptr<ContextState> ContextState::start(MPI_Comm comm, const ContextOptions& options,
                                                  bool owns_mpi) {
  check_usable(comm);
  auto context = std::make_shared<ContextState>();
  context->rank_.set_owner(context);
  context->owns_mpi_ = owns_mpi;
  try {
    context->connect(comm, options);
  } catch (...) {
    context->stop();
    context->release();
    if (context->groups_) context->groups_->drop_groups();
    throw;
  }
  return context;
}

void ContextState::connect(MPI_Comm comm, const ContextOptions& options) {
  // Only some ranks may have a bad setting. The error is held back until the bootstrap can pass it
  // to all ranks.
  std::exception_ptr bad_setting;
  try {
    rank_.read_settings(options);
  } catch (...) {
    bad_setting = std::current_exception();
  }
  const ContextOptions& settings = rank_.settings();
  Topology only_the_rank;
  only_the_rank.rank = rank_in(comm);
  rank_.set_topology(only_the_rank, /*is_complete=*/false);
  Watchdog& watchdog = rank_.watchdog();
  watchdog.use_application_comm(comm);

  const std::vector<int> ranks = all_ranks(comm);
  const SetupWaits waits(
      rank_.engine(), watchdog,
      watchdog.recorder().make_scope(fingerprint("context"), "all ranks", ranks, settings.timeout));
  MPI_Comm data = duplicate(comm, waits);
  endpoint_ = std::make_shared<Endpoint>(data, duplicate(data, waits));
  const auto tags = std::make_shared<TagRanges>(highest_tag());
  everyone_ = std::make_unique<Everyone>(endpoint_, tags, waits, ranks);
  Bootstrap& everyone = everyone_->bootstrap;
  everyone.all_or_none(kReadingSettings, [&] {
    if (bad_setting) std::rethrow_exception(bad_setting);
  });
  everyone.agree("making a context", describe_shared_settings(settings));
  report_unknown_variables();

  Topology found = discover_topology(data, everyone, settings);
  found.has_fast_network =
      settings.network == Network::automatic
          ? has_fast_network(everyone_->channel, everyone_->waits, everyone, found)
          : settings.network == Network::fast;
  rank_.set_topology(std::move(found), /*is_complete=*/true);
  const Topology& topology = rank_.topology();
  waits.scope().label += topology.context_suffix();
  start_diagnostics();
  groups_ = std::make_unique<GroupRegistry>(rank_, endpoint_, tags, everyone);
  if (settings.device == Device::cuda) rank_.set_gpu(open_gpu(rank_.services(), everyone));
  groups_->make_world();
  // A fast rank may fail or abort its new context while this one is still making it. Its notice is
  // read only now, so that the constructor succeeds on all ranks or on none.
  watchdog.open_notices(endpoint_);
  end_at_finalize();
  const Place& place = topology.places[topology.local_rank_of[topology.rank]];
  rank_.log().write(
      LogLevel::info,
      "node {} of {}, {} on {}, NUMA domain {}, {} network, SIMD target {}, MPI_THREAD_MULTIPLE {}",
      topology.node_of[topology.rank], topology.node_count,
      counted(topology.ranks_on_machine, "rank"), counted(topology.cores_on_machine, "core"),
      place.domain != Place::kNone ? std::to_string(place.domain) : "not fixed",
      topology.has_fast_network ? "fast" : "tcp", kernels::host::simd_target(),
      rank_.services().mpi_from_any_thread ? "granted" : "not granted");
}

void ContextState::report_unknown_variables() {
  const std::vector<std::string> unknown = unknown_variables();
  Bootstrap& everyone = everyone_->bootstrap;
  if (everyone.all(kReadingSettings, unknown.empty())) return;
  const std::vector<std::uint64_t> fingerprints =
      everyone.all_gather(kReadingSettings, fingerprint(join(unknown)));
  // Of the ranks with the same unknown variables, only the first reports them.
  const int self = rank_.topology().rank;
  if (std::ranges::find(fingerprints, fingerprints[self]) - fingerprints.begin() != self) return;
  for (const std::string& name : unknown) {
    rank_.log().write(LogLevel::error, "{} is set, but is no setting; `meshard info` lists them",
                      name);
  }
}

void ContextState::start_diagnostics() {
  const ContextOptions& settings = rank_.settings();
  everyone_->bootstrap.all_or_none("making a context", [&] {
    rank_.watchdog().open(endpoint_, /*listen=*/rank_.services().mpi_from_any_thread &&
                                         settings.progress != ProgressMode::caller);
  });
  if (!rank_.trace().is_on()) return;
  timeline_ = std::make_unique<Timeline>(rank_.trace(), rank_.topology(), everyone_->bootstrap,
                                         everyone_->waits, *endpoint_);
  timeline_->begin(settings.trace);
}

// Makes MPI_Finalize end the context. MPI_Finalize first deletes the attributes of MPI_COMM_SELF,
// while MPI still works, and that runs this callback.
void ContextState::end_at_finalize() {
  const auto on_delete = [](MPI_Comm /*comm*/, int /*key*/, void* value, void* /*extra*/) {
    auto* context = static_cast<ContextState*>(value);
    // The key is invalid already if the context is deleting its own attribute.
    if (std::exchange(context->finalize_key_, MPI_KEYVAL_INVALID) == MPI_KEYVAL_INVALID)
      return MPI_SUCCESS;
    context->finish_and_report();
    context->stop();
    context->release();
    return MPI_SUCCESS;
  };
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &finalize_key_, nullptr),
            "MPI_Comm_create_keyval");
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, finalize_key_, this), "MPI_Comm_set_attr");
}

}  // namespace meshard::detail
