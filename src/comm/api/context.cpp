#include "meshard/context.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "comm/api/runtime.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/access.hpp"
#include "core/views.hpp"

namespace meshard {

using detail::Access;

namespace {

/// A context started MPI and then failed, so the next attempt takes it over.
std::atomic<bool> mpi_is_orphaned = false;

/// Says whether the caller is to end MPI.
bool start_mpi(int* argc, char*** argv) {
  if (detail::mpi_started()) return mpi_is_orphaned.exchange(false);
  int granted = 0;
  detail::check_mpi(MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &granted), "MPI_Init_thread");
  return true;
}

std::shared_ptr<detail::Runtime> start_on_all_ranks(int* argc, char*** argv,
                                                    const ContextOptions& options) {
  const bool owns_mpi = start_mpi(argc, argv);
  try {
    return detail::Runtime::start(MPI_COMM_WORLD, options, owns_mpi);
  } catch (...) {
    if (owns_mpi) mpi_is_orphaned = true;
    throw;
  }
}

void check_can_allocate(const detail::Runtime& runtime, std::size_t count, DType dtype) {
  runtime.check_running();
  detail::check_dtype(dtype);
  if (count > detail::kMaxCount) {
    detail::refuse("cannot allocate {} elements; was the count negative?", count);
  }
}

}  // namespace

Context::Context(MPI_Comm comm, const ContextOptions& options)
    : state_(detail::Runtime::start(comm, options, /*owns_mpi=*/false)) {}

Context::Context(int& argc, char**& argv, const ContextOptions& options)
    : state_(start_on_all_ranks(&argc, &argv, options)) {}

Context::Context(const ContextOptions& options)
    : state_(start_on_all_ranks(nullptr, nullptr, options)) {}

Context::~Context() { state_->close(); }

void Context::close() {
  state_->finish_or_throw();
  state_->close();
}

int Context::rank() const { return state_->topology().rank; }
int Context::size() const { return static_cast<int>(state_->topology().node_of.size()); }
Group Context::world() const { return state_->handle(state_->world()); }
std::vector<Group> Context::groups() const { return state_->groups(); }
int Context::node_count() const { return state_->topology().node_count; }
int Context::local_rank() const { return state_->topology().local_rank_of[rank()]; }
int Context::local_size() const { return state_->topology().local_size; }

int Context::node_of(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::refuse("there is no rank {}: ranks run from 0 to {}", rank, size() - 1);
  }
  return state_->topology().node_of[rank];
}

Device Context::device() const { return state_->settings().device; }

std::optional<int> Context::gpu() const {
  return state_->gpu() != nullptr ? std::optional(state_->gpu()->gpu()) : std::nullopt;
}

Stream Context::make_stream(const std::string& name, const StreamOptions& options) const {
  detail::check_stream_name(name);
  return Access::make<Stream>(state_->device(options.device).make_stream(name, options.priority));
}

Event Context::make_event(const EventOptions& options) const {
  return Access::make<Event>(state_->device(options.device).make_event());
}

Buffer Context::allocate(std::size_t count, DType dtype) const {
  check_can_allocate(*state_, count, dtype);
  return Access::make<Buffer>(state_->device().allocate(count, dtype));
}

Buffer Context::allocate_pinned(std::size_t count, DType dtype) const {
  check_can_allocate(*state_, count, dtype);
  return Access::make<Buffer>(state_->device().allocate_pinned(count, dtype));
}

std::chrono::duration<double> Context::time_waited() const {
  const detail::Engine::ProgressGuard guard(state_->engine());
  return state_->engine().time_waited();
}

std::string Context::flight_record() const { return state_->watchdog().flight_record(); }

void Context::abort(const std::exception& error) const { state_->abort(error); }

int run(int& argc, char**& argv, const std::function<void(Context&)>& program,
        const ContextOptions& options) {
  const bool started = start_mpi(&argc, &argv);
  std::optional<Context> context;
  try {
    context.emplace(MPI_COMM_WORLD, options);
  } catch (const Error& error) {
    // There is no context to choose a speaker yet, but all ranks share an error in the settings.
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
