#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

#include "comm/transports/shm/node_file.hpp"
#include "meshard/view.hpp"

namespace meshard::detail {

/// Where a buffer lies in its owner's memory, in a form that peers can use.
struct Location {
  enum class Kind : std::uint8_t { none, shared, private_memory };

  Kind kind = Kind::none;
  /// For `shared`: the offset in the owner's range of the node's file. For `private_memory`: the
  /// address in the owner's process.
  std::uint64_t offset = 0;

  explicit operator bool() const { return kind != Kind::none; }
};

/// The parts of the node's file that this process has mapped. A rank is given by its `local_rank`,
/// which is its local rank on the node.
///
/// Each rank's range of the file is cut into arenas of 4, 4, 8, 16, ... MiB. An arena is mapped
/// when it is first needed, and stays mapped until the context ends. So the address space in use
/// follows the peak of the live buffers, and a rank can free a buffer without telling its peers.
///
/// Lookups take no lock, and any thread may make them. Mapping needs the context's set-up lock.
class ArenaMap {
 public:
  static constexpr std::uint64_t kFirstArenaBytes = std::uint64_t{4} << 20;

  static int arena_of(std::uint64_t offset) {
    return static_cast<int>(std::bit_width(offset / kFirstArenaBytes));
  }
  static std::uint64_t start_of(int arena) {
    return arena == 0 ? 0 : kFirstArenaBytes << (arena - 1);
  }
  static std::uint64_t bytes_of(int arena) { return start_of(arena + 1) - start_of(arena); }

  ArenaMap(NodeFile file, int own_local_rank, int local_size);
  ArenaMap(const ArenaMap&) = delete;
  ArenaMap& operator=(const ArenaMap&) = delete;
  ~ArenaMap() { close(); }

  [[nodiscard]] int own_local_rank() const { return own_local_rank_; }
  /// 0 if there is no file.
  [[nodiscard]] int arenas_per_rank() const { return arenas_; }

  /// Maps an arena of the rank at `local_rank`. Returns false if it was mapped already. Throws
  /// out_of_memory.
  bool map(int local_rank, int arena);
  /// Only for an arena that `map` has just added, and in which nothing lies.
  void unmap(int local_rank, int arena) noexcept;
  void close() noexcept;

  /// Records that the rank at `local_rank` has mapped this rank's arena.
  void add_reader(int arena, int local_rank) { entry(local_rank, arena).reads_own = true; }
  [[nodiscard]] bool all_can_read(int arena, const std::vector<int>& local_ranks) const;

  /// Where the view lies in this rank's range. Empty if it lies elsewhere, or if any of the readers
  /// has not mapped its arena.
  [[nodiscard]] Location locate(ConstView view, const std::vector<int>& readers) const;

  /// The offset's arena must be mapped.
  [[nodiscard]] std::byte* address(int local_rank, std::uint64_t offset) const {
    const int arena = arena_of(offset);
    return entry(local_rank, arena).base + (offset - start_of(arena));
  }

  /// Whether the pointer is into the range of the rank at `local_rank`.
  [[nodiscard]] bool contains(int local_rank, const void* pointer) const {
    return find_arena(local_rank, pointer) < arenas_;
  }

  /// Gives the pages back to the system. All ranks then read zeros there.
  void discard(int local_rank, std::uint64_t offset, std::uint64_t bytes) const noexcept;

 private:
  struct Entry {
    std::atomic<std::byte*> base = nullptr;
    /// Whether this local rank has mapped this process's own arena of the same number.
    std::atomic<bool> reads_own = false;
  };

  [[nodiscard]] Entry& entry(int local_rank, int arena) const {
    return entries_[(local_rank * arenas_) + arena];
  }
  /// The arena of that rank into which the pointer points, or `arenas_` if there is none.
  [[nodiscard]] int find_arena(int local_rank, const void* pointer) const;
  [[nodiscard]] off_t file_offset(int local_rank, std::uint64_t offset) const {
    return static_cast<off_t>((local_rank * file_.bytes_per_rank) + offset);
  }

  NodeFile file_;
  int own_local_rank_;
  int arenas_;
  mutable std::vector<Entry> entries_;
};

/// The system's page size, which is 64 KiB on some Arm and POWER machines.
std::size_t page_bytes();

/// Allocates the pages of mapped shared memory now, so that they come from this rank's NUMA node.
/// Where a first write would end the process with SIGBUS, this throws out_of_memory instead, on
/// Linux 5.14 and newer.
void populate(std::byte* begin, std::size_t bytes);

}  // namespace meshard::detail
