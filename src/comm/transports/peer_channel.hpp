#pragma once

#include <span>

#include "comm/transports/message_header.hpp"

namespace meshard::detail {

/// Ordered messages between this rank and one peer. No call blocks. One thread at a time may use
/// the channel.
class PeerChannel {
 public:
  PeerChannel() = default;
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;
  virtual ~PeerChannel() = default;

  /// Where to write the next message, which must then be posted. The room may be shorter than
  /// `most_bytes`, in whole cache lines. Its data is null while the channel is full.
  [[nodiscard]] virtual std::span<std::byte> outbox(std::size_t most_bytes) = 0;
  virtual void post(const MessageHeader& header) = 0;

  /// Whether the posted messages need no further call from the sender. With `taken`, a channel in
  /// shared memory also requires that the receiver has taken them all, which a zero-copy send must
  /// wait for.
  [[nodiscard]] virtual bool flushed(bool taken) = 0;

  /// The header of the oldest message that has arrived, or null. The header and the inbox stay
  /// valid until `take`.
  [[nodiscard]] virtual const MessageHeader* peek() = 0;
  [[nodiscard]] virtual const std::byte* inbox() const = 0;
  virtual void take() = 0;
};

}  // namespace meshard::detail
