#include "meshard/context.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "comm/api/context_state.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"
#include "core/views.hpp"

namespace meshard {

using detail::Access;

namespace {

/// Set if a context started MPI and then failed to start itself. The next context takes over the
/// duty to finalize MPI.
std::atomic<bool> mpi_is_orphaned = false;

int wanted_thread_level(const ContextOptions& options) {
  constexpr std::array kLevels = {MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED,
                                  MPI_THREAD_MULTIPLE};
  try {
    return kLevels.at(static_cast<std::size_t>(detail::resolve_settings(options).thread_level));
  } catch (const Error&) {
    // Making the context reports the bad setting, on all ranks.
    return MPI_THREAD_MULTIPLE;
  }
}

/// Starts MPI unless it is running. Returns whether the caller must finalize it.
bool start_mpi(int* argc, char*** argv, const ContextOptions& options) {
  if (detail::mpi_started()) return mpi_is_orphaned.exchange(false);
  int granted = 0;
  detail::check_mpi(MPI_Init_thread(argc, argv, wanted_thread_level(options), &granted),
                    "MPI_Init_thread");
  return true;
}

std::shared_ptr<detail::ContextState> start_on_all_ranks(int* argc, char*** argv,
                                                         const ContextOptions& options) {
  const bool owns_mpi = start_mpi(argc, argv, options);
  try {
    return detail::ContextState::start(MPI_COMM_WORLD, options, owns_mpi);
  } catch (...) {
    if (owns_mpi) mpi_is_orphaned = true;
    throw;
  }
}

void check_can_allocate(const detail::RankState& rank, std::size_t count, DType dtype) {
  rank.check_running();
  detail::check_dtype(dtype);
  if (count > detail::kMaxCount) {
    detail::refuse("cannot allocate {} elements; was the count negative?", count);
  }
}

}  // namespace

Context::Context(MPI_Comm comm, const ContextOptions& options)
    : state_(detail::ContextState::start(comm, options, /*owns_mpi=*/false)) {}

Context::Context(int& argc, char**& argv, const ContextOptions& options)
    : state_(start_on_all_ranks(&argc, &argv, options)) {}

Context::Context(const ContextOptions& options)
    : state_(start_on_all_ranks(nullptr, nullptr, options)) {}

Context::~Context() {
  state_->close();
  state_->groups().drop_groups();
}

void Context::close() {
  state_->finish_or_throw();
  state_->close();
}

void Context::fail(const std::exception& error) const { state_->fail_alone(error); }

const std::string& Context::name() const { return state_->rank().settings().name; }
int Context::rank() const { return state_->rank().topology().rank; }
int Context::size() const { return static_cast<int>(state_->rank().topology().node_of.size()); }
Group Context::world() const { return state_->groups().world().handle(); }

int Context::node_count() const { return state_->rank().topology().node_count; }
int Context::local_rank() const { return state_->rank().topology().local_rank_of[rank()]; }
int Context::local_size() const { return state_->rank().topology().local_size; }

int Context::node_of(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::refuse("there is no rank {}: ranks run from 0 to {}", rank, size() - 1);
  }
  return state_->rank().topology().node_of[rank];
}

std::vector<Group> Context::groups() const {
  std::vector<Group> handles;
  for (const auto& group : state_->groups().live_groups(/*cached=*/false))
    handles.push_back(group->handle());
  return handles;
}

Device Context::device() const { return state_->rank().settings().device; }

std::optional<int> Context::gpu() const {
  return state_->rank().gpu() != nullptr ? std::optional(state_->rank().gpu()->gpu())
                                         : std::nullopt;
}

Stream Context::make_stream(const std::string& name, const StreamOptions& options) const {
  detail::check_stream_name(name);
  return Access::make<Stream>(
      state_->rank().device(options.device.value_or(device())).make_stream(name, options.priority));
}

Event Context::make_event(const EventOptions& options) const {
  return Access::make<Event>(state_->rank().device(options.device.value_or(device())).make_event());
}

Buffer Context::allocate(std::size_t count, DType dtype) const {
  check_can_allocate(state_->rank(), count, dtype);
  return Access::make<Buffer>(state_->rank().device().allocate(count, dtype));
}

Buffer Context::allocate_pinned(std::size_t count, DType dtype) const {
  check_can_allocate(state_->rank(), count, dtype);
  return Access::make<Buffer>(state_->rank().device().allocate_pinned(count, dtype));
}

std::chrono::duration<double> Context::time_waited() const {
  return state_->rank().engine().time_waited();
}

std::string Context::flight_record() const { return state_->rank().watchdog().flight_record(); }

void Context::abort(const std::exception& error) const { state_->abort(error); }

int run(int& argc, char**& argv, const std::function<void(Context&)>& program,
        const ContextOptions& options) {
  const bool started = start_mpi(&argc, &argv, options);
  std::optional<Context> context;
  try {
    context.emplace(MPI_COMM_WORLD, options);
  } catch (const Error& error) {
    // Without a context, the ranks cannot elect one to print the error. These kinds of error are
    // thrown on all ranks, so rank 0 prints them alone.
    const bool shared = error.code() == ErrorCode::invalid_argument ||
                        error.code() == ErrorCode::mismatch ||
                        error.code() == ErrorCode::unavailable;
    int rank = 0;
    if (shared && !detail::mpi_ended()) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) detail::print_error(error.what());
    if (shared && started) MPI_Finalize();
    return EXIT_FAILURE;
  }
  try {
    program(*context);
    if (const std::optional<Error>& cause = Access::state(*context).own_failure())
      throw Error(*cause);
    context->close();
  } catch (const std::exception& error) {
    context->abort(error);
  } catch (...) {
    context->abort(detail::current_error());
  }
  context.reset();
  if (started && !detail::mpi_ended()) MPI_Finalize();
  return EXIT_SUCCESS;
}

}  // namespace meshard
