#pragma once

#include <array>
#include <atomic>

#include "comm/transports/message_header.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// CPUs fetch cache lines in pairs, so lines that different ranks write lie this far apart.
inline constexpr std::size_t kApart = 2 * kCacheLine;

// Atomics in memory that processes share must not hide a lock.
using Flag = std::atomic_ref<std::uint16_t>;
static_assert(Flag::is_always_lock_free && std::atomic_ref<std::uint64_t>::is_always_lock_free);

/// Copies a header into shared memory, where peers poll its `turn`. Headers are reused in short
/// rings, so 16 bits tell a new message from the last one.
inline void publish(const MessageHeader& posted, MessageHeader& shared, std::uint64_t turn) {
  shared.signature = posted.signature;
  shared.bytes = posted.bytes;
  shared.form = posted.form;
  shared.dtype = posted.dtype;
  // Release publishes the header and the payload. It also orders this rank's earlier reads before a
  // peer's reuse of what was read.
  Flag(shared.turn).store(static_cast<std::uint16_t>(turn), std::memory_order_release);
}

inline bool is_published(MessageHeader& shared, std::uint64_t turn) {
  // Acquire pairs with the release in publish.
  return Flag(shared.turn).load(std::memory_order_acquire) == static_cast<std::uint16_t>(turn);
}

/// A reader calls this while it polls a flag, so that a short payload arrives with the flag and not
/// a cache miss later.
inline void prefetch(const std::byte* payload, std::size_t bytes) {
  for (std::size_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(payload + byte);
}

/// A message header in shared memory, with room for a short payload. One rank writes it.
///
/// A payload of up to 32 bytes shares the header's cache line (`inside`), and so arrives with the
/// flag. One of up to five cache lines goes in `beside`.
struct alignas(kApart) FlagLine {
  static constexpr std::size_t kInARing = 8;
  static constexpr std::size_t kMostBytes = 5 * kCacheLine;
  using Ring = std::array<FlagLine, kInARing>;

  static FlagLine& in(Ring& ring, std::uint64_t round) { return ring[round % kInARing]; }

  /// Prefetches the header's cache line for writing, so that the next `publish` need not wait to
  /// take the line from its last readers.
  void claim() {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(header));
#else
    __builtin_prefetch(&header, 1);
#endif
  }

  /// Where a payload of this size goes, or null if it does not fit in the FlagLine.
  [[nodiscard]] std::byte* room_for(std::size_t bytes) {
    if (bytes <= inside.size()) return inside.data();
    return bytes <= beside.size() ? beside.data() : nullptr;
  }

  MessageHeader header;
  std::array<std::byte, kCacheLine - sizeof(MessageHeader)> inside;
  std::array<std::byte, kMostBytes> beside;
};

static_assert(sizeof(MessageHeader) == 32 && sizeof(FlagLine) == 3 * kApart);

}  // namespace meshard::detail
