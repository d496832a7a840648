#pragma once

#include "comm/transports/message_header.hpp"

namespace meshard::detail {

/// Messages in order between this rank and one other. No call blocks.
class PeerChannel {
 public:
  PeerChannel() = default;
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;
  virtual ~PeerChannel() = default;

  [[nodiscard]] virtual std::size_t capacity() const = 0;

  /// Where the next message goes, or null while the pipe is full.
  [[nodiscard]] virtual std::byte* outbox(std::size_t bytes) = 0;
  virtual void post(const MessageHeader& header) = 0;

  /// Whether the sender can walk away. With `taken`, whether the receiver is done with everything.
  [[nodiscard]] virtual bool flushed(bool taken) = 0;

  /// The oldest message's note, or null. Both it and the inbox are valid until `take`.
  [[nodiscard]] virtual const MessageHeader* peek() = 0;
  [[nodiscard]] virtual const std::byte* inbox() const = 0;
  virtual void take() = 0;
};

}  // namespace meshard::detail
