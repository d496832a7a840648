#include "comm/transports/shm/window_teardown.hpp"

#include <map>
#include <mutex>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

struct LeftoverWindows {
  std::mutex mutex;
  std::multimap<std::uint64_t, MPI_Win> by_id;
};

// Never destroyed, since MPI_Finalize may be called from an exit handler.
LeftoverWindows& leftover_windows() {
  static auto* const leftovers = new LeftoverWindows();
  return *leftovers;
}

int free_leftover_windows(MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*extra*/) {
  LeftoverWindows& leftovers = leftover_windows();
  const std::lock_guard lock(leftovers.mutex);
  for (auto& [id, window] : leftovers.by_id) free_window(window);
  return MPI_SUCCESS;
}

}  // namespace

void free_window(MPI_Win& window) {
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
}

void prepare_to_free_at_finalize() {
  static std::once_flag once;
  std::call_once(once, [] {
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_leftover_windows, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
  });
}

void free_at_finalize(std::uint64_t id, MPI_Win window) {
  LeftoverWindows& leftovers = leftover_windows();
  const std::lock_guard lock(leftovers.mutex);
  leftovers.by_id.emplace(id, window);
}

}  // namespace meshard::detail
