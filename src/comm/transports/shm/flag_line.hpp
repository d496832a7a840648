#pragma once

#include <array>
#include <atomic>

#include "comm/transports/message_header.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// CPUs fetch cache lines in pairs, so lines that different ranks write lie this far apart.
inline constexpr std::size_t kApart = 2 * kCacheLine;

/// A cache line with a note, the flag that publishes it, and room for a very short message, which
/// then arrives with the flag. The next lines take a slightly longer one, and are fetched beside
/// it. Lines are used in a short ring, so a turn's low bits tell it from the last.
struct alignas(kApart) FlagLine {
  // Atomics in memory that processes share must not hide a lock.
  using Flag = std::atomic_ref<std::uint16_t>;
  static_assert(Flag::is_always_lock_free);

  void publish(const MessageHeader& posted, std::uint64_t turn) {
    header.signature = posted.signature;
    header.bytes = posted.bytes;
    header.form = posted.form;
    header.dtype = posted.dtype;
    // Release publishes the note and the data, and also ends this rank's reads before it.
    Flag(header.turn).store(static_cast<std::uint16_t>(turn), std::memory_order_release);
  }

  /// Takes the line back from its last readers now, so that the next publish need not wait for
  /// them.
  void claim() {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(header));
#else
    __builtin_prefetch(&header, 1);
#endif
  }

  [[nodiscard]] const MessageHeader* header_of(std::uint64_t turn) {
    for (std::size_t byte = 0; byte < beside.size(); byte += kCacheLine)
      __builtin_prefetch(&beside[byte]);
    // Acquire pairs with the release in publish.
    const bool there =
        Flag(header.turn).load(std::memory_order_acquire) == static_cast<std::uint16_t>(turn);
    return there ? &header : nullptr;
  }

  /// Null if that is too long.
  [[nodiscard]] std::byte* room_for(std::size_t bytes) {
    if (bytes <= inside.size()) return inside.data();
    return bytes <= beside.size() ? beside.data() : nullptr;
  }

  MessageHeader header;
  std::array<std::byte, kCacheLine - sizeof(MessageHeader)> inside;
  std::array<std::byte, 5 * kCacheLine> beside;
};

static_assert(sizeof(MessageHeader) == 32 && sizeof(FlagLine) == 3 * kApart);

}  // namespace meshard::detail
