#include "comm/runtime.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "comm/mpi/check.hpp"
#include "comm/mpi/communicators.hpp"
#include "comm/mpi/topology.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {
namespace {

// After a failure, ranks may never come, so the end waits only this long for them.
constexpr Seconds kPatienceAfterFailure{2.0};

/// MPI may still write to the buffers of requests that never finished, so their owner stays.
void keep_for_ever(std::shared_ptr<Runtime> runtime) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<Runtime>>();
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(runtime));
}

}  // namespace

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
  std::exception_ptr bad_setting;
  try {
    settings_ = resolve_settings(options);
    check_progress_mode();
  } catch (const Error&) {
    bad_setting = std::current_exception();
  }

  parent_ = keep(duplicate(comm, waiter()));
  const std::vector<int> everyone = all_ranks(parent_);
  bootstrap_ = std::make_unique<SetupChannel>(parent_, everyone, "all ranks", waiter());
  SetupChannel& bootstrap = *bootstrap_;
  bootstrap.all_or_none("reading the settings", [&] {
    if (bad_setting) std::rethrow_exception(bad_setting);
  });
  bootstrap.agree("making a context", describe_shared_settings(settings_));

  topology_ = discover_topology(bootstrap, settings_.pretend_nodes);
  log_ = Log(settings_.log, topology_.rank);
  windows_.configure(engine(), topology_, settings_.shm_bytes, log_);
  single_copy_.probe(bootstrap, topology_, settings_.single_copy, log_);
  board_.open(keep(duplicate(parent_, waiter())));
  {
    const Engine::Visit visit(engine());
    // Looking at the board also lets MPI advance the application's own messages, for which a
    // peer may be waiting before it joins us.
    engine().configure({.progress_thread = settings_.progress != ProgressMode::caller,
                        .may_spin = topology_.has_a_core_each(),
                        .while_waiting = [this] { board_.throw_if_posted(); }});
  }
  if (settings_.device == Device::cuda) gpu_ = open_gpu(*this, bootstrap);
  world_ = &group("", "world", everyone);
  watch_finalize();
  log_.write(LogLevel::info, "node {} of {}, {} on {}, SIMD target {}, MPI_THREAD_MULTIPLE {}",
             topology_.node_of[topology_.rank], topology_.node_count,
             counted(topology_.ranks_on_machine, "rank"),
             counted(topology_.cores_on_machine, "core"), kernels::host::simd_target(),
             mpi_from_any_thread_ ? "granted" : "not granted");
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

  const SetupTurn turn = take_setup_turn();
  // The messages of an attempt that was given up would be taken for those of the next.
  if (group_making_failure_) throw Error(*group_making_failure_);
  try {
    const Members members(name, std::move(ranks), topology_);
    MPI_Comm comm = keep(make_communicator(parent_, members, key, waiter()));
    lock.lock();
    GroupState& made = groups_.try_emplace(key, *this, members, comm).first->second;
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

MPI_Comm Runtime::keep(MPI_Comm comm) {
  communicators_.push_back(comm);
  check_mpi(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return comm;
}

void Runtime::retire(std::shared_ptr<void> owner) {
  const std::lock_guard lock(retired_mutex_);
  if (!ended_) retired_.push_back(std::move(owner));
}

void Runtime::release_retired() {
  const std::lock_guard lock(retired_mutex_);
  retired_.clear();
}

const Error* Runtime::failure() const {
  for (const auto& [key, group] : groups_) {
    if (const Error* cause = group.failure()) return cause;
  }
  if (errand_failure_) return &*errand_failure_;
  return group_making_failure_ ? &*group_making_failure_ : nullptr;
}

void Runtime::drain() {
  {
    Engine::Visit visit(engine());
    visit.wait([&] { return engine().idle() ? Progress::done : Progress::blocked; });
  }
  // After a failure, the peers of what is pending may never come.
  if (gpu_ && failure() == nullptr) gpu_->drain();
}

void Runtime::finish_or_throw() {
  if (ended_) return;
  drain();
  if (const Error* cause = failure()) throw Error(*cause);
  finish();
  if (const Error* cause = failure()) throw Error(*cause);
}

void Runtime::finish_errand_of(GroupState& group) {
  try {
    group.finish_errand();
  } catch (const Error& error) {
    errand_failure_ = error;
  }
}

void Runtime::finish() {
  if (all_finished_) return;
  drain();
  // All ranks hear of a mismatch, and may well go on to end in good order.
  const Error* cause = failure();
  const bool ranks_may_be_lost = cause != nullptr && cause->code() != ErrorCode::mismatch;
  const Seconds limit = settings_.timeout;
  guard(parent_,
        Waiter(engine(), ranks_may_be_lost ? std::min(kPatienceAfterFailure, limit) : limit),
        "ending the context");
  none_failed_ = bootstrap_->all("ending the context", cause == nullptr);
  if (none_failed_) {
    // All ranks go through their groups in the order of the keys.
    for (auto& [key, group] : groups_) finish_errand_of(group);
    for (auto& [key, group] : groups_) group.compare_calls();
    if (const Error* late = failure()) log_.write(LogLevel::warn, "{}", late->what());
    none_failed_ = bootstrap_->all("ending the context", failure() == nullptr);
  }
  all_finished_ = true;
}

bool Runtime::end(bool communicate) noexcept {
  if (ended_) return all_finished_;
  try {
    if (communicate) finish();
  } catch (const std::exception& error) {
    log_.write(LogLevel::warn, "{}", error.what());
  }
  ended_ = true;
  for (auto& [key, group] : groups_) group.abandon_errand();
  for (auto& [key, group] : groups_) group.close(Device::cuda, none_failed_);
  if (gpu_) gpu_->close(none_failed_);
  engine().stop();
  release_retired();
  for (auto& [key, group] : groups_) group.close(Device::host, none_failed_);
  // After a failure on any rank, no rank frees anything: they may not hold the same windows, and a
  // later communicator could get the id, and so the stray messages, of a freed one.
  windows_.close(/*free=*/none_failed_);
  if (int key = finalize_key_; key != MPI_KEYVAL_INVALID) {
    MPI_Comm_delete_attr(MPI_COMM_SELF, key);
    MPI_Comm_free_keyval(&key);
  }
  if (none_failed_) {
    for (MPI_Comm& comm : communicators_) MPI_Comm_free(&comm);
  } else {
    keep_for_ever(shared_from_this());
  }
  return all_finished_;
}

void Runtime::close() noexcept {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_birth_;
  // MPI_Finalize would wait without end for a rank that did not come. If this process exits
  // without it, mpirun ends the job.
  if (end(/*communicate=*/!unwinding) && owns_mpi_ && !mpi_ended()) MPI_Finalize();
}

void Runtime::abort(const std::exception& error) {
  if (ended_) {
    print_error(error.what());
    std::exit(EXIT_FAILURE);
  }
  end(/*communicate=*/false);
  board_.abort(error);
}

}  // namespace meshard::detail
