#pragma once

#include <mpi.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "core/log.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

/// A place in a rank's part of a shared window. Offsets, because each rank maps it elsewhere.
struct Location {
  std::uint64_t window = 0;  ///< 0 for memory that peers cannot read.
  std::uint64_t offset = 0;

  explicit operator bool() const { return window != 0; }
};

/// An MPI shared window over the members of a group that are on this node.
struct Window {
  /// Alike on all its ranks, and unique on each.
  std::uint64_t id = 0;
  MPI_Win handle = MPI_WIN_NULL;
  /// By place on the node: where that rank's page-aligned part begins; null for other ranks.
  std::vector<std::byte*> parts;
  std::byte* own = nullptr;
  std::size_t own_bytes = 0;
  /// For a window that is one buffer for all its ranks: where that lies.
  std::byte* node_copy = nullptr;
  std::size_t node_copy_bytes = 0;
};

/// A group's ranks on this node, and the way to agree with the whole group.
struct Neighbourhood {
  const Members& members;
  Bootstrap& setup;
  MPI_Comm comm;
};

/// All shared windows of a context. Making one needs the set-up turn, and lookups the engine's
/// lock.
class Windows {
 public:
  void configure(Engine& engine, const Topology& topology, std::size_t limit, const Log& log);

  /// Collective over the whole group. Gives each rank a zeroed part of the size that it asks for.
  /// Null on all members if any node lacks the room, and on a member that is alone on its node.
  const Window* make(const Neighbourhood& group, std::size_t own_bytes);

  /// The same for one buffer of `bytes` on each node, which its ranks share.
  const Window* make_node_copy(const Neighbourhood& group, std::size_t bytes);

  /// Local. Gives whole pages of this rank's parts back to the system, never to be used again.
  void discard(std::byte* begin, std::size_t bytes);

  /// Where the view lies, if all of these ranks can read it there.
  [[nodiscard]] Location locate(ConstView view, const std::vector<int>& reader_places) const;

  [[nodiscard]] const std::byte* follow(Location location, int place) const;

  [[nodiscard]] bool is_node_copy(const void* buffer) const;

  /// Freeing is collective, and in the order of making, which is the same on all ranks. Without
  /// `free`, the windows stay until MPI_Finalize.
  void close(bool free) noexcept;
  /// Relaxed: it publishes nothing, and only turns a use after the end into an error.
  [[nodiscard]] bool closed() const { return closed_.load(std::memory_order_relaxed); }

 private:
  enum class Use { own_parts, node_copy };

  const Window* make(const Neighbourhood& group, std::size_t share, Use use);
  [[nodiscard]] bool has_room(const Members& members, std::size_t own_share,
                              std::size_t node_bytes) const;
  [[nodiscard]] Window map(const Neighbourhood& group, std::uint64_t id,
                           std::size_t own_bytes) const;
  const Window* decline(const Members& members, std::size_t node_bytes);

  Engine* engine_ = nullptr;
  const Topology* topology_ = nullptr;
  Log log_;
  std::size_t allowance_ = 0;
  std::deque<Window> windows_;  ///< By rising id.
  bool warned_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace meshard::detail
