#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "comm/descriptors/signature.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The header of each message of a NodeChannel or a PeerChannel.
struct MessageHeader {
  /// A set of the bits below, so that the forms of many messages can be merged into one.
  using Form = std::uint8_t;
  static constexpr Form kNothing = 0;    ///< The message has no data.
  static constexpr Form kStaged = 1;     ///< The payload is the data.
  static constexpr Form kContinued = 2;  ///< The sender needs another round, unknown to its peers.
  static constexpr Form kZeroCopy = 4;   ///< The data stays in the sender's buffer.
  static constexpr Form kDiffers = 8;    ///< In a summary: not all signatures match.

  Signature signature;
  std::uint32_t bytes = 0;  ///< The payload's size.
  Form form = kNothing;
  DType dtype = DType::f32;  ///< Of the data.
  /// In shared memory: the low 16 bits of the round's or message's number. Storing it publishes
  /// this header. In an MpiPeerChannel: the low 16 bits of GroupChannel::cycle.
  std::uint16_t turn = 0;
};

/// The distance between pieces of this size that lie side by side in a message.
constexpr std::size_t pitch_of(std::size_t bytes) {
  return bytes < kCacheLine ? round_up(bytes, 8) : round_up(bytes, kCacheLine);
}

/// The longest chunk in which `bytes` should pass through shared memory. The writer and the reader
/// overlap only from the second chunk on, so there should be several chunks.
inline std::size_t pipelined_bytes(std::size_t bytes) {
  return std::max(4 * kPage, round_up(bytes / 8, kPage));
}

}  // namespace meshard::detail
