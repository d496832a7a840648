#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "comm/descriptors/signature.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The header of each message of a NodeChannel or a PeerChannel.
struct MessageHeader {
  enum class Form : std::uint8_t {
    nothing,    ///< The message has no payload.
    staged,     ///< The payload is the data.
    continued,  ///< Like `staged`, and the sender needs another round, unknown to its peers.
    zero_copy,  ///< The payload says where the data lies in the sender's memory.
  };

  Signature signature;
  std::uint32_t bytes = 0;  ///< The payload's size; with Pattern::scatter, that for one peer.
  Form form = Form::nothing;
  DType dtype = DType::f32;  ///< Of the data.
  /// In shared memory: the low 16 bits of the round's or message's number. Storing it publishes
  /// this header. In an MpiPeerChannel: the low 16 bits of GroupChannel::cycle.
  std::uint16_t turn = 0;
};

/// The longest chunk in which `bytes` should pass through shared memory. The writer and the reader
/// overlap only from the second chunk on, so there should be several chunks.
inline std::size_t pipelined_bytes(std::size_t bytes) {
  return std::max(2 * kPage, round_up(bytes / 8, kPage));
}

}  // namespace meshard::detail
