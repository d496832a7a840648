#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "comm/transports/shm/arena_map.hpp"
#include "comm/transports/shm/free_list.hpp"

namespace meshard::detail {

/// Allocates extents from this rank's range of the node's file, and returns freed pages to the
/// system. All calls are local, and any thread may make them. Sizes are multiples of the page size.
class SharedHeap {
 public:
  /// Freed buffers keep their pages up to this many bytes, for the next buffers of the same sizes.
  static constexpr std::uint64_t kCachedBytes = std::uint64_t{16} << 20;

  struct Extent {
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  /// `limit` is the most bytes that this rank may hold. While `may_be_in_use` returns true, pending
  /// work may still use a freed buffer, so `give_back` caches the buffer with its contents whatever
  /// its size. A later `charge` or `take` may still discard or reuse that buffer.
  SharedHeap(NodeFile file, const Topology& topology, std::uint64_t limit,
             std::function<bool()> may_be_in_use);

  [[nodiscard]] ArenaMap& arenas() { return arenas_; }
  [[nodiscard]] const ArenaMap& arenas() const { return arenas_; }

  /// Counts bytes against the limit. Throws out_of_memory beyond it.
  void charge(std::uint64_t bytes);
  void refund(std::uint64_t bytes) noexcept;

  /// Returns zeroed memory, whose arena the caller must map. Throws out_of_memory.
  Extent take(std::uint64_t bytes, bool may_use_cache);

  /// Frees a buffer that only this rank holds.
  void give_back(Extent extent) noexcept;
  /// Frees an extent whose allocation has failed. Its arena need not be mapped.
  void give_back_unused(Extent extent) noexcept;

  /// For an extent of this rank's that several ranks of the node hold. Its first page counts the
  /// holders.
  void start_sharing(Extent extent, int holders);
  /// Each holder calls this once. The last one returns the pages to the system, and the rank at
  /// `owner` can then reuse the extent.
  void stop_sharing(int owner, Extent extent) noexcept;

  /// For memory that MPI may still use after a failure: `close` then unmaps nothing, and leaves
  /// that to the destructor, which the memory's holder delays.
  void keep_mapped() { keeps_mapped_ = true; }

  /// Unmaps everything. Freeing does nothing afterwards.
  void close() noexcept;
  [[nodiscard]] bool is_closed() const { return is_closed_.load(std::memory_order_relaxed); }

 private:
  [[nodiscard]] std::atomic_ref<std::uint32_t> holders_of(int owner, Extent extent) const;
  std::optional<Extent> take_from_open_arenas(std::uint64_t bytes);
  void release(Extent extent) noexcept;
  void add_to_free_list(Extent extent) noexcept;
  void shrink_cache(std::uint64_t most_bytes) noexcept;
  void collect_shared() noexcept;

  ArenaMap arenas_;
  std::function<bool()> may_be_in_use_;
  std::mutex mutex_;
  std::uint64_t allowance_;                    ///< What is left of the limit.
  std::vector<std::optional<FreeList>> free_;  ///< By arena; empty for one that was never used.
  std::deque<Extent> cached_;                  ///< Oldest first.
  std::uint64_t cached_bytes_ = 0;
  /// This rank's extents that it has dropped, but that a peer may still hold.
  std::vector<Extent> still_shared_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> keeps_mapped_ = false;
};

}  // namespace meshard::detail
