// Contexts and meshes.

#include <cstdlib>
#include <mutex>
#include <vector>

#include "capi/handles.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/abort.hpp"

using namespace meshard;
using namespace meshard::capi;

namespace {

/// For an abort that names no context. Oldest first.
class OpenContexts {
 public:
  void add(const meshard_context* context) {
    const std::lock_guard lock(mutex_);
    contexts_.push_back(context);
  }

  void remove(const meshard_context* context) {
    const std::lock_guard lock(mutex_);
    std::erase(contexts_, context);
  }

  const meshard_context* oldest() {
    const std::lock_guard lock(mutex_);
    return contexts_.empty() ? nullptr : contexts_.front();
  }

 private:
  std::mutex mutex_;
  std::vector<const meshard_context*> contexts_;
};

OpenContexts open_contexts;

static_assert(MESHARD_THREAD_SINGLE == static_cast<int>(ThreadLevel::single) &&
              MESHARD_THREAD_MULTIPLE == static_cast<int>(ThreadLevel::multiple));

/// `message`, or for NULL this thread's last error, or `fallback` if it has had none.
Error cause_from(const char* message, const char* fallback) {
  if (message != nullptr) return {ErrorCode::cancelled, message};
  return last_error().value_or(Error(ErrorCode::cancelled, fallback));
}

/// `arguments` are what a Context takes before its options.
template <class... Arguments>
void open_context(const meshard_context_options* options, meshard_context** context,
                  Arguments&... arguments) {
  const meshard_context_options given = completed(options, MESHARD_CONTEXT_OPTIONS_INIT);
  ContextOptions chosen;
  chosen.device = device_or_default(given.device).value_or(Device::host);
  if (given.gpu != -1) chosen.gpu = given.gpu;
  chosen.timeout = std::chrono::duration<double>(given.timeout);
  if (given.trace != nullptr) chosen.trace = given.trace;
  if (given.name != nullptr) chosen.name = given.name;
  chosen.thread_level = enum_of<ThreadLevel>(given.thread_level);
  hand_out(context, "context", [&] {
    meshard_context made{nullptr, std::make_shared<GroupHandles>()};
    made.context = std::make_unique<Context>(arguments..., chosen);
    return made;
  });
  open_contexts.add(*context);
}

}  // namespace

meshard_status meshard_context_create(MPI_Comm comm, const meshard_context_options* options,
                                      meshard_context** context) {
  return guarded([&] { open_context(options, context, comm); });
}

meshard_status meshard_context_start(int* argc, char*** argv,
                                     const meshard_context_options* options,
                                     meshard_context** context) {
  return guarded([&] {
    if (argc != nullptr && argv != nullptr) {
      open_context(options, context, *argc, *argv);
    } else {
      open_context(options, context);
    }
  });
}

meshard_status meshard_context_close(meshard_context* context) {
  return guarded([&] {
    NEEDED(context)->context->close();
    open_contexts.remove(context);
  });
}

void meshard_context_destroy(meshard_context* context) {
  open_contexts.remove(context);
  delete context;
}

meshard_status meshard_context_fail(const meshard_context* context, const char* message) {
  return guarded([&] {
    NEEDED(context)->context->fail(cause_from(message, "the program failed the context"));
    open_contexts.remove(context);
  });
}

void meshard_abort(const meshard_context* context, const char* message) {
  guarded([&] {
    const Error error = cause_from(message, "the job was aborted");
    if (context == nullptr) context = open_contexts.oldest();
    if (context != nullptr) context->context->abort(error);
    detail::print_error(error.what());
  });
  if (detail::mpi_started() && !detail::mpi_ended()) detail::abort_job(/*has_printed=*/true);
  std::exit(EXIT_FAILURE);
}

const char* meshard_context_name(const meshard_context* context) {
  return or_else<const char*>(nullptr, [&] { return NEEDED(context)->context->name().c_str(); });
}

int meshard_context_rank(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->rank(); });
}

int meshard_context_size(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->size(); });
}

int meshard_context_node_count(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->node_count(); });
}

int meshard_context_local_rank(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->local_rank(); });
}

int meshard_context_local_size(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->local_size(); });
}

int meshard_context_gpu(const meshard_context* context) {
  return or_else(-1, [&] { return NEEDED(context)->context->gpu().value_or(-1); });
}

const meshard_group* meshard_context_world(const meshard_context* context) {
  return or_else<const meshard_group*>(
      nullptr, [&] { return NEEDED(context)->groups->acquire(context->context->world()); });
}

meshard_status meshard_mesh_create(const meshard_context* context, const meshard_axis* axes,
                                   size_t axis_count, const meshard_mesh_options* options,
                                   meshard_mesh** mesh) {
  return guarded([&] {
    std::vector<Axis> named;
    for (const meshard_axis& axis : list_of(axes, axis_count, "axes")) {
      named.push_back({NEEDED(axis.name), axis.size});
    }
    const meshard_mesh_options given = completed(options, MESHARD_MESH_OPTIONS_INIT);
    const std::span ranks = list_of(given.ranks, given.rank_count, "ranks");
    hand_out(mesh, "mesh", [&] {
      return meshard_mesh{
          Mesh(*NEEDED(context)->context, named, {.ranks = {ranks.begin(), ranks.end()}}),
          context->groups};
    });
  });
}

void meshard_mesh_destroy(meshard_mesh* mesh) { delete mesh; }

meshard_status meshard_mesh_submesh(const meshard_mesh* mesh, const char* axes,
                                    meshard_mesh** submesh) {
  return guarded([&] {
    hand_out(submesh, "submesh",
             [&] { return meshard_mesh{NEEDED(mesh)->mesh.submesh(axes_of(axes)), mesh->groups}; });
  });
}

meshard_status meshard_mesh_at(const meshard_mesh* mesh, const char* axis, int coordinate,
                               meshard_mesh** slice) {
  return guarded([&] {
    hand_out(slice, "slice", [&] {
      return meshard_mesh{NEEDED(mesh)->mesh.at(NEEDED(axis), coordinate), mesh->groups};
    });
  });
}

int meshard_mesh_contains(const meshard_mesh* mesh, int rank) {
  return or_else(0, [&] { return NEEDED(mesh)->mesh.contains(rank) ? 1 : 0; });
}

meshard_status meshard_mesh_size(const meshard_mesh* mesh, const char* axis, int* size) {
  return guarded([&] {
    const Mesh& whole = NEEDED(mesh)->mesh;
    *NEEDED(size) = axis != nullptr ? whole.size(axis) : whole.size();
  });
}

meshard_status meshard_mesh_neighbor(const meshard_mesh* mesh, const char* axis, int steps,
                                     int periodic, int* rank) {
  return guarded(
      [&] { *NEEDED(rank) = NEEDED(mesh)->mesh.neighbor(NEEDED(axis), steps, periodic != 0); });
}

meshard_status meshard_mesh_coordinate(const meshard_mesh* mesh, const char* axis,
                                       int* coordinate) {
  return guarded([&] { *NEEDED(coordinate) = NEEDED(mesh)->mesh.coordinate(NEEDED(axis)); });
}

meshard_status meshard_mesh_group(const meshard_mesh* mesh, const char* axes,
                                  const meshard_group** group) {
  return guarded([&] {
    NEEDED(group);
    *group = NEEDED(mesh)->groups->acquire(mesh->mesh.group(axes_of(NEEDED(axes))));
  });
}
