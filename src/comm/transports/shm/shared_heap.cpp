#include "comm/transports/shm/shared_heap.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kMostCachedBuffers = 16;

}  // namespace

SharedHeap::SharedHeap(NodeFile file, const Topology& topology, std::uint64_t limit,
                       std::function<bool()> may_be_in_use)
    : arenas_(std::move(file), topology.local_rank_of[topology.rank], topology.local_size),
      may_be_in_use_(std::move(may_be_in_use)),
      allowance_(limit),
      free_(arenas_.arenas_per_rank()) {}

void SharedHeap::charge(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > allowance_)
    fail(ErrorCode::out_of_memory, "MESHARD_SHM_BYTES leaves it only {}",
         describe_bytes(allowance_));
  allowance_ -= bytes;
  shrink_cache(allowance_);
}

void SharedHeap::refund(std::uint64_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  allowance_ += bytes;
}

SharedHeap::Extent SharedHeap::take(std::uint64_t bytes, bool may_use_cache) {
  // Linux refuses a private mapping that exceeds the machine's memory, but not a memfd. Populating
  // such a memfd would trigger the OOM killer.
  if (bytes > physical_memory())
    fail(ErrorCode::out_of_memory, "the machine has less memory than that");
  const std::lock_guard lock(mutex_);
  collect_shared();
  if (may_use_cache) {
    if (const auto cached = std::ranges::find(cached_, bytes, &Extent::bytes);
        cached != cached_.end() && bytes <= kCachedBytes) {
      const Extent extent = *cached;
      cached_.erase(cached);
      cached_bytes_ -= bytes;
      std::memset(arenas_.address(arenas_.own_local_rank(), extent.offset), 0, bytes);
      return extent;
    }
  }
  // Evict as many cached bytes as are about to be allocated, so that the cache never raises the
  // peak.
  shrink_cache(
      std::min(kCachedBytes, cached_bytes_ - std::min(may_use_cache ? bytes : 0, cached_bytes_)));
  if (const std::optional<Extent> extent = take_from_open_arenas(bytes)) return *extent;
  shrink_cache(0);
  if (const std::optional<Extent> extent = take_from_open_arenas(bytes)) return *extent;

  int arena = 0;
  while (arena < std::ssize(free_) && (free_[arena] || ArenaMap::bytes_of(arena) < bytes)) ++arena;
  // No arena is left, so `map` throws, and its error gives the reason.
  if (arena == std::ssize(free_)) arenas_.map(arenas_.own_local_rank(), arena);
  FreeList& list = free_[arena].emplace();
  if (ArenaMap::bytes_of(arena) > bytes)
    list.give(ArenaMap::start_of(arena) + bytes, ArenaMap::bytes_of(arena) - bytes);
  return {ArenaMap::start_of(arena), bytes};
}

std::optional<SharedHeap::Extent> SharedHeap::take_from_open_arenas(std::uint64_t bytes) {
  for (std::optional<FreeList>& list : free_) {
    if (const std::optional<std::uint64_t> offset = list ? list->take(bytes) : std::nullopt)
      return Extent{*offset, bytes};
  }
  return std::nullopt;
}

// NOLINTBEGIN(bugprone-exception-escape): only for want of a few bytes of memory.
void SharedHeap::give_back(Extent extent) noexcept {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  const bool may_be_in_use = may_be_in_use_();
  if (extent.bytes > kCachedBytes && !may_be_in_use) {
    release(extent);
  } else {
    cached_.push_back(extent);
    cached_bytes_ += extent.bytes;
  }
  if (!may_be_in_use) shrink_cache(kCachedBytes);
}

void SharedHeap::give_back_unused(Extent extent) noexcept {
  const std::lock_guard lock(mutex_);
  release(extent);
}

void SharedHeap::start_sharing(Extent extent, int holders) {
  // One more than the holders, so that the count reaches 0 only after the last holder has discarded
  // the pages. The owner must not reuse the extent before that.
  holders_of(arenas_.own_local_rank(), extent) = holders + 1;
}

void SharedHeap::stop_sharing(int owner, Extent extent) noexcept {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  if (holders_of(owner, extent).fetch_sub(1) == 2) {
    arenas_.discard(owner, extent.offset + page_bytes(), extent.bytes - page_bytes());
    holders_of(owner, extent) = 0;
  }
  if (owner != arenas_.own_local_rank()) return;
  still_shared_.push_back(extent);
}

void SharedHeap::collect_shared() noexcept {
  std::erase_if(still_shared_, [&](Extent extent) {
    const bool is_free = holders_of(arenas_.own_local_rank(), extent) == 0;
    // Only the first page is left, and it is zero. Discarding it would interrupt all cores that
    // have it mapped, and the next group will probably take it again.
    if (is_free) add_to_free_list(extent);
    return is_free;
  });
}

void SharedHeap::release(Extent extent) noexcept {
  arenas_.discard(arenas_.own_local_rank(), extent.offset, extent.bytes);
  add_to_free_list(extent);
}

void SharedHeap::add_to_free_list(Extent extent) noexcept {
  if (std::optional<FreeList>& list = free_[ArenaMap::arena_of(extent.offset)])
    list->give(extent.offset, extent.bytes);
}

void SharedHeap::shrink_cache(std::uint64_t most_bytes) noexcept {
  for (; cached_bytes_ > most_bytes || cached_.size() > kMostCachedBuffers; cached_.pop_front()) {
    release(cached_.front());
    cached_bytes_ -= cached_.front().bytes;
  }
}
// NOLINTEND(bugprone-exception-escape)

std::atomic_ref<std::uint32_t> SharedHeap::holders_of(int owner, Extent extent) const {
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(arenas_.address(owner, extent.offset)));
}

void SharedHeap::close() noexcept {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  if (!keeps_mapped_) arenas_.close();
}

}  // namespace meshard::detail
