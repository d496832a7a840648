#include "process.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "comm/api/context_state.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"

namespace meshard::python {
namespace {

struct ProcessState {
  pid_t pid = 0;  ///< A forked child inherits the exit handlers, but is no rank.
  bool owns_mpi = false;
  std::vector<ContextPointer> contexts;
  std::optional<Error> uncaught;
};

/// Never destroyed, since exit handlers use it.
ProcessState& process_state() {
  static auto* const state = new ProcessState();
  return *state;
}

bool is_running_rank() { return process_state().pid == getpid() && !detail::mpi_ended(); }

/// Ends the job. Without a context, exiting with no MPI_Finalize makes the launcher do that.
[[noreturn]] void abort_process(const Error& error) {
  ProcessState& state = process_state();
  state.pid = 0;
  // The newest context of the most ranks is the one in which the others are most likely to wait.
  std::shared_ptr<Context> widest;
  for (const ContextPointer& context : state.contexts) {
    if (!widest || context->get()->size() >= widest->size()) widest = context->get();
  }
  if (widest && widest->size() > 1) widest->abort(error);
  // A context of one rank has no one to tell, but may have a save to finish.
  for (const ContextPointer& context : state.contexts) context->get()->fail(error);
  std::exit(EXIT_FAILURE);
}

void abort_if_uncaught() {
  if (const std::optional<Error>& error = process_state().uncaught; error && is_running_rank())
    abort_process(*error);
}

void finish_saves() {
  if (!is_running_rank()) return;
  for (const ContextPointer& context : std::vector(process_state().contexts)) {
    const std::shared_ptr<Context> open = context->get();
    const LeavePython left;
    for (const auto& group : detail::Access::state(*open).groups().live_groups(/*cached=*/true))
      group->finish_pending_operation_alone();
  }
}

// Python calls this when it has shut down, so the program's files are flushed. It comes before
// mpi4py's handler, which would wait for all ranks in MPI_Finalize.
void after_python() {
  if (!is_running_rank()) return;
  stop_daemon_threads();
  abort_if_uncaught();
}

// Only the C library's handlers learn the status of a sys.exit.
void at_exit(int status, void* /*argument*/) {
  if (!is_running_rank()) return;
  ProcessState& state = process_state();
  state.pid = 0;
  if (status != EXIT_SUCCESS) {
    const Error error(ErrorCode::cancelled,
                      fmt::format("the program exited with status {}", status));
    for (const ContextPointer& context : state.contexts) context->get()->fail(error);
    // Without MPI_Finalize, the launcher ends the other ranks and reports this status.
    if (detail::ranks_in(MPI_COMM_WORLD) > 1) return;
  }
  for (const ContextPointer& context : state.contexts)
    announce_departure(*context->get(), "its program has ended");
  bool may_finalize = state.owns_mpi;
  for (const ContextPointer& context : state.contexts) {
    detail::ContextState& ending = detail::Access::state(*context->get());
    ending.close();
    may_finalize = may_finalize && (status != EXIT_SUCCESS || ending.all_ranks_arrived());
  }
  if (may_finalize) MPI_Finalize();
}

// At a Ctrl-C, Open MPI's mpirun sends SIGTERM to the ranks and prints nothing.
void report_termination(int signal) {
  constexpr std::string_view kMessage =
      "error: rank 0 got SIGTERM: the job was interrupted or cancelled, or a rank has failed\n";
  if (process_state().pid == getpid()) [[maybe_unused]]
    const auto written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void report_termination_unless_handled() {
  struct sigaction present{};
  sigaction(SIGTERM, nullptr, &present);
  if (present.sa_handler == SIG_DFL) std::signal(SIGTERM, report_termination);
}

void start_mpi() {
  ProcessState& state = process_state();
  if (!detail::mpi_started()) {
    constexpr std::array kLevels = {MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED,
                                    MPI_THREAD_MULTIPLE};
    const int level =
        kLevels.at(static_cast<std::size_t>(detail::resolve_settings({}).thread_level));
    int granted = 0;
    detail::check_mpi(
        without_gil([&] { return MPI_Init_thread(nullptr, nullptr, level, &granted); }),
        "MPI_Init_thread");
    state.owns_mpi = true;
  }
  if (state.pid != 0) return;
  state.pid = getpid();
  pthread_atfork(nullptr, nullptr, leak_all_handles);
  Py_AtExit(after_python);
  on_exit(at_exit, nullptr);
  if (!detail::mpi_ended() && detail::rank_in(MPI_COMM_WORLD) == 0 &&
      detail::ranks_in(MPI_COMM_WORLD) > 1) {
    report_termination_unless_handled();
  }
}

std::pair<int, int> place_in_world() {
  start_mpi();
  if (detail::mpi_ended()) detail::fail(ErrorCode::misuse, "MPI was finalized");
  return {detail::rank_in(MPI_COMM_WORLD), detail::ranks_in(MPI_COMM_WORLD)};
}

std::string mpi_library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.data();
}

std::string mpi_library_path() {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(&PMPI_Init_thread), &found);
  return found.dli_fname != nullptr ? found.dli_fname : "";
}

}  // namespace

ContextPointer open_context(std::optional<MPI_Fint> comm, ContextOptions options) {
  start_mpi();
  options.is_interrupted = signal_has_raised;
  const auto context = std::make_shared<PyContext>(without_gil([&] {
    const bool has_comm = comm && !detail::mpi_ended();
    return share_with_python(new Context(has_comm ? MPI_Comm_f2c(*comm) : MPI_COMM_WORLD, options));
  }));
  detail::Access::state(*context->get()).keep_buffers_mapped();
  process_state().contexts.push_back(context);
  // Handlers run in reverse, so this one comes before those that CUDA has just registered.
  if (options.device == Device::cuda) on_exit(at_exit, nullptr);
  return context;
}

void announce_departure(Context& context, const std::string& reason) {
  if (detail::Access::state(context).rank().has_ended()) return;
  for (const Group& group : context.groups())
    detail::GroupState::of(group).announce_departure(reason);
}

void end_context(PyContext& context) {
  std::erase_if(process_state().contexts,
                [&](const ContextPointer& each) { return each.get() == &context; });
  context.take();
}

void bind_process(nb::module_& module) {
  module.def("mpi_has_started", &detail::mpi_started);
  module.def("start_mpi", &place_in_world, "Start MPI if need be, and return the rank and size.");
  module.def("mpi_library_version", &mpi_library_version);
  module.def("mpi_library_path", &mpi_library_path);
  module.attr("built_mpiexec") = MESHARD_BUILT_MPIEXEC;
  module.def("mpi_allows_threads", [] {
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    return level == MPI_THREAD_MULTIPLE;
  });
  module.def("finish_saves", &finish_saves);
  module.def("abort_if_uncaught", &abort_if_uncaught, NoGil());
  module.def("stop_entering_python", &stop_entering_python);
  module.def(
      "abort_at_exit",
      [](const std::string& message, bool is_consequence) {
        process_state().uncaught.emplace(
            is_consequence ? ErrorCode::peer_failed : ErrorCode::cancelled, message);
      },
      "message"_a, "is_consequence"_a);
}

}  // namespace meshard::python
