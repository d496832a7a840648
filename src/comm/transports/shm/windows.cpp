#include "comm/transports/shm/windows.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "comm/transports/shm/window_teardown.hpp"
#include "core/arithmetic.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingAWindow = "making a shared window";

// Open MPI's own segments are sparse files of this size, which it fills later without a check.
constexpr std::size_t kMpiReservePerRank = std::size_t{4} << 20;

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

/// Backs the pages from this rank's NUMA node, and zeroes them. Says whether there was room:
/// a plain first touch of a full tmpfs would be a SIGBUS.
bool touch(std::byte* begin, std::size_t bytes) {
  if (bytes == 0) return true;
#ifdef MADV_POPULATE_WRITE
  const std::size_t lead = address(begin) % sysconf(_SC_PAGESIZE);
  // Linux before 5.14 does not know the advice.
  if (madvise(begin - lead, lead + bytes, MADV_POPULATE_WRITE) != 0 && errno != EINVAL)
    return false;
#endif
  std::memset(begin, 0, bytes);
  return true;
}

bool is_unified(MPI_Win window) {
  int* model = nullptr;
  int found = 0;
  check_mpi(MPI_Win_get_attr(window, MPI_WIN_MODEL, static_cast<void*>(&model), &found),
            "MPI_Win_get_attr");
  return found != 0 && *model == MPI_WIN_UNIFIED;
}

/// Collective. The id is above all that any member's process has used, in whichever context.
std::uint64_t agree_on_window_id(Bootstrap& setup) {
  static std::atomic<std::uint64_t> highest = 0;
  const std::uint64_t id = std::ranges::max(setup.gather(kMakingAWindow, ++highest));
  for (std::uint64_t seen = highest; seen < id;) highest.compare_exchange_weak(seen, id);
  return id;
}

}  // namespace

void Windows::configure(Engine& engine, const Topology& topology, std::size_t limit,
                        const Log& log) {
  engine_ = &engine;
  topology_ = &topology;
  allowance_ = limit;
  log_ = log;
  prepare_to_free_at_finalize();
}

const Window* Windows::make(const Neighbourhood& group, std::size_t own_bytes) {
  return make(group, round_up(own_bytes, kPage), Use::own_parts);
}

const Window* Windows::make_node_copy(const Neighbourhood& group, std::size_t bytes) {
  return make(group, round_up(ceil_div(bytes, group.members.neighbours().size()), kPage),
              Use::node_copy);
}

const Window* Windows::make(const Neighbourhood& group, std::size_t share, Use use) {
  const Members& members = group.members;
  const bool alone = members.neighbours().size() == 1;
  const std::vector<std::uint64_t> shares = group.setup.gather(kMakingAWindow, share);
  std::size_t node_bytes = 0;
  for (const int member : members.neighbours()) {
    node_bytes = std::min<std::size_t>(node_bytes + shares[member], kMaxCount);
  }
  // Agreed first, because MPI leaves the other ranks waiting if one fails to make the file.
  if (!group.setup.all(kMakingAWindow, alone || has_room(members, share, node_bytes))) {
    return decline(members, node_bytes);
  }
  const std::uint64_t id = agree_on_window_id(group.setup);

  Window* window = nullptr;
  bool usable = true;
  if (!alone) {
    // In a node copy the first rank's part is the buffer, but each touches the share it will write.
    const bool is_copy = use == Use::node_copy;
    const std::size_t copy_bytes = members.neighbour_index == 0 ? node_bytes : 0;
    Window mapped = map(group, id, is_copy ? copy_bytes : share);
    if (is_copy) {
      mapped.node_copy = mapped.parts[members.neighbour_places[0]];
      mapped.node_copy_bytes = node_bytes;
    }
    std::byte* own = is_copy ? mapped.node_copy + (members.neighbour_index * share) : mapped.own;
    usable = is_unified(mapped.handle) && touch(own, share);
    MPI_Win_sync(mapped.handle);
    // Listed before the vote: a peer that is through it may lend from the window at once.
    const Engine::ProgressGuard guard(*engine_);
    window = &windows_.emplace_back(std::move(mapped));
  }
  if (!group.setup.all(kMakingAWindow, usable)) {
    group.setup.guard(kMakingAWindow);
    if (window != nullptr) {
      free_window(window->handle);
      const Engine::ProgressGuard guard(*engine_);
      windows_.pop_back();
    }
    return decline(members, node_bytes);
  }
  if (window != nullptr) {
    MPI_Win_sync(window->handle);
    allowance_ -= share;
  }
  return window;
}

void Windows::discard(std::byte* begin, std::size_t bytes) {
  if (madvise(begin, bytes, MADV_REMOVE) == 0) allowance_ += bytes;
}

bool Windows::has_room(const Members& members, std::size_t own_share,
                       std::size_t node_bytes) const {
  // The other groups of a mesh axis make their windows at the same moment.
  const auto ranks = static_cast<double>(topology_->ranks_on_machine);
  const double all_groups =
      static_cast<double>(node_bytes) * ranks / static_cast<double>(members.neighbours().size());
  const double needed = (1.06 * all_groups) + (ranks * kMpiReservePerRank);
  const std::optional room = free_shared_memory();
  return own_share <= allowance_ && (!room || needed <= static_cast<double>(*room));
}

Window Windows::map(const Neighbourhood& group, std::uint64_t id, std::size_t own_bytes) const {
  Window window{.id = id, .parts = std::vector<std::byte*>(topology_->local_size)};
  MPI_Info info = MPI_INFO_NULL;
  MPI_Info_create(&info);
  MPI_Info_set(info, "alloc_shared_noncontig", "true");
  void* base = nullptr;
  // A page more, because MPI aligns the parts to less.
  const int status = MPI_Win_allocate_shared(static_cast<MPI_Aint>(own_bytes + kPage), 1, info,
                                             group.comm, static_cast<void*>(&base), &window.handle);
  MPI_Info_free(&info);
  check_mpi(status, "MPI_Win_allocate_shared");
  check_mpi(MPI_Win_set_errhandler(window.handle, MPI_ERRORS_RETURN), "MPI_Win_set_errhandler");
  // Loads and stores belong inside an epoch. This one lasts the window's life.
  check_mpi(MPI_Win_lock_all(MPI_MODE_NOCHECK, window.handle), "MPI_Win_lock_all");

  const std::vector<int>& places = group.members.neighbour_places;
  for (int index = 0; index < std::ssize(places); ++index) {
    MPI_Aint bytes = 0;
    int unit = 0;
    check_mpi(MPI_Win_shared_query(window.handle, index, &bytes, &unit, static_cast<void*>(&base)),
              "MPI_Win_shared_query");
    window.parts[places[index]] =
        static_cast<std::byte*>(base) + (round_up(address(base), kPage) - address(base));
  }
  window.own = window.parts[places[group.members.neighbour_index]];
  window.own_bytes = own_bytes;
  return window;
}

const Window* Windows::decline(const Members& members, std::size_t node_bytes) {
  if (!std::exchange(warned_, true) && members.self == 0) {
    log_.write(LogLevel::warn,
               "{} gets no {} of shared memory and takes a slower path; give /dev/shm more room "
               "(in Docker, --shm-size) or raise MESHARD_SHM_BYTES",
               members.describe(), describe_bytes(node_bytes));
  }
  return nullptr;
}

Location Windows::locate(ConstView view, const std::vector<int>& reader_places) const {
  for (const Window& window : windows_) {
    const std::uintptr_t offset = address(view.data()) - address(window.own);
    if (offset >= window.own_bytes || view.bytes() > window.own_bytes - offset) continue;
    const bool all_can_read = std::all_of(reader_places.begin(), reader_places.end(),
                                          [&](int place) { return window.parts[place]; });
    return all_can_read ? Location{.window = window.id, .offset = offset} : Location{};
  }
  return {};
}

const std::byte* Windows::follow(Location location, int place) const {
  const auto window =
      std::partition_point(windows_.begin(), windows_.end(),
                           [&](const Window& each) { return each.id < location.window; });
  if (window == windows_.end() || window->id != location.window) {
    fail(ErrorCode::mismatch, "a peer lent memory from a window that this rank has not made");
  }
  return window->parts[place] + location.offset;
}

bool Windows::is_node_copy(const void* buffer) const {
  return std::any_of(windows_.begin(), windows_.end(), [&](const Window& window) {
    return address(buffer) - address(window.node_copy) < window.node_copy_bytes;
  });
}

void Windows::close(bool free) noexcept {
  // Relaxed: the flag only turns a late use of a buffer into an error.
  closed_.store(true, std::memory_order_relaxed);
  if (!free) {
    for (const Window& window : windows_) free_at_finalize(window.id, window.handle);
    return;
  }
  for (Window& window : windows_) free_window(window.handle);
  windows_.clear();
}

}  // namespace meshard::detail
