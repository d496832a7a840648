#include "comm/api/runtime.hpp"

#include <algorithm>
#include <mutex>

#include "comm/bootstrap/communicators.hpp"
#include "comm/bootstrap/discover_topology.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

std::shared_ptr<Runtime> Runtime::start(MPI_Comm comm, const ContextOptions& options,
                                        bool owns_mpi) {
  check_usable(comm);
  auto runtime = std::make_shared<Runtime>();
  runtime->owns_mpi_ = owns_mpi;
  try {
    runtime->connect(comm, options);
  } catch (...) {
    runtime->end(/*communicate=*/false);
    throw;
  }
  return runtime;
}

void Runtime::connect(MPI_Comm comm, const ContextOptions& options) {
  int level = 0;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  mpi_from_any_thread_ = level == MPI_THREAD_MULTIPLE;

  // A bad setting may be one rank's alone, so it is thrown only once all ranks can hear of it.
  const std::exception_ptr bad_setting = read_settings(options);
  topology_.rank = rank_in(comm);
  log_ = Log(settings_.log, topology_.rank);
  const auto configure_engine = [this](bool may_spin) {
    const Engine::ProgressGuard guard(engine());
    // Looking also lets MPI advance the application's own messages, for which a peer may be
    // waiting before it joins us.
    engine().configure({.progress_thread = settings_.progress != ProgressMode::caller,
                        .may_spin = may_spin,
                        .while_waiting = [this] { watchdog_.look(); }});
  };
  configure_engine(/*may_spin=*/false);
  watchdog_.borrow(comm);

  const std::vector<int> everyone = all_ranks(comm);
  const Waiter all = waiter(watchdog_.recorder().make_scope("context", "all ranks", everyone));
  parent_ = keep(duplicate(comm, all));
  bootstrap_ = std::make_unique<Bootstrap>(parent_, all);
  Bootstrap& bootstrap = *bootstrap_;
  bootstrap.all_or_none("reading the settings", [&] {
    if (bad_setting) std::rethrow_exception(bad_setting);
  });
  bootstrap.agree("making a context", describe_shared_settings(settings_));
  report_unknown_variables();

  topology_ = discover_topology(bootstrap, settings_.pretend_nodes);
  configure_engine(topology_.has_a_core_each());
  start_watchdog();
  windows_.configure(engine(), topology_, settings_.shm_bytes, log_);
  single_copy_.probe(bootstrap, topology_, settings_.single_copy, log_);
  if (settings_.device == Device::cuda) gpu_ = open_gpu(*this, bootstrap);
  world_ = &group("", "world", everyone);
  watch_finalize();
  log_.write(LogLevel::info, "node {} of {}, {} on {}, SIMD target {}, MPI_THREAD_MULTIPLE {}",
             topology_.node_of[topology_.rank], topology_.node_count,
             counted(topology_.ranks_on_machine, "rank"),
             counted(topology_.cores_on_machine, "core"), kernels::host::simd_target(),
             mpi_from_any_thread_ ? "granted" : "not granted");
}

std::exception_ptr Runtime::read_settings(const ContextOptions& options) {
  try {
    settings_ = resolve_settings(options);
    check_progress_mode();
    if (!settings_.flight_record.empty()) watchdog_.keep_record_in(settings_.flight_record);
    if (!settings_.trace.empty()) trace().turn_on(settings_.trace_events);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Runtime::report_unknown_variables() {
  const std::vector<std::string> unknown = unknown_variables();
  const std::vector<std::uint64_t> prints =
      bootstrap_->gather("reading the settings", fingerprint(join(unknown)));
  // Of the ranks with the same ones, the first speaks.
  if (std::ranges::find(prints, prints[topology_.rank]) - prints.begin() != topology_.rank) return;
  for (const std::string& name : unknown) {
    log_.write(LogLevel::error, "{} is set, but is no setting; `meshard info` lists them", name);
  }
}

void Runtime::start_watchdog() {
  MPI_Comm comm = keep(duplicate(parent_, bootstrap_->waiter()));
  bootstrap_->all_or_none("making a context", [&] {
    watchdog_.open(comm,
                   /*listen=*/mpi_from_any_thread_ && settings_.progress != ProgressMode::caller);
  });
  if (!trace().is_on()) return;
  timeline_ = std::make_unique<Timeline>(trace(), topology_, *bootstrap_, comm);
  timeline_->begin(settings_.trace);
}

void Runtime::check_progress_mode() const {
  if (settings_.progress == ProgressMode::thread && !mpi_from_any_thread_) {
    refuse(
        "the progress mode \"thread\" (MESHARD_PROGRESS) needs MPI_THREAD_MULTIPLE; ask "
        "MPI_Init_thread for it, or use the mode \"auto\"");
  }
}

// MPI_Finalize first deletes the attributes of MPI_COMM_SELF, while MPI still works.
void Runtime::watch_finalize() {
  const auto on_delete = [](MPI_Comm /*comm*/, int /*key*/, void* value, void* /*extra*/) {
    auto* runtime = static_cast<Runtime*>(value);
    runtime->finalize_key_ = MPI_KEYVAL_INVALID;
    runtime->end(/*communicate=*/true);
    return MPI_SUCCESS;
  };
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &finalize_key_, nullptr),
            "MPI_Comm_create_keyval");
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, finalize_key_, this), "MPI_Comm_set_attr");
}

AnyDevice& Runtime::device(std::optional<Device> kind) {
  if (kind.value_or(settings_.device) == Device::host) return host_;
  if (!gpu_)
    refuse("this needs a GPU, but the context was made without {{.device = Device::cuda}}");
  return gpu_->device();
}

void Runtime::check_place(ConstView view, std::string_view role) {
  // A GPU also knows its memory when a view says host.
  device(gpu_ ? Device::cuda : view.device()).check_place(view, role);
}

void Runtime::check_running() const {
  if (ended_) fail(ErrorCode::misuse, "the context has ended, or MPI was finalized");
}

GroupState& Runtime::group(const std::string& mesh, const std::string& name,
                           std::vector<int> ranks) {
  check_running();
  const std::string key = mesh + ": " + name;
  std::unique_lock lock(groups_mutex_);
  if (const auto found = groups_.find(key); found != groups_.end() && found->second.connected()) {
    return found->second;
  }
  lock.unlock();

  const SetupLock setting_up = lock_setup();
  // The messages of an attempt that was given up would be taken for those of the next.
  if (group_making_failure_) throw Error(*group_making_failure_);
  try {
    const Members members(name, std::move(ranks), topology_);
    Scope& scope = watchdog_.recorder().make_scope(key, members.describe(), members.ranks);
    MPI_Comm comm = keep(make_communicator(parent_, members, key, waiter(scope)));
    lock.lock();
    GroupState& made = groups_.try_emplace(key, *this, members, scope, comm).first->second;
    lock.unlock();
    made.connect();
    return made;
  } catch (...) {
    group_making_failure_ = current_error();
    throw;
  }
}

Group Runtime::handle(GroupState& group) {
  return Access::make<Group>(std::shared_ptr<GroupState>(shared_from_this(), &group));
}

std::vector<Group> Runtime::groups() {
  const std::lock_guard lock(groups_mutex_);
  std::vector<Group> handles;
  for (auto& [key, group] : groups_) {
    if (group.connected()) handles.push_back(handle(group));
  }
  return handles;
}

MPI_Comm Runtime::keep(MPI_Comm comm) {
  communicators_.push_back(comm);
  check_mpi(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return comm;
}

}  // namespace meshard::detail
