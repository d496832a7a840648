#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/descriptors/call.hpp"
#include "core/arithmetic.hpp"

// The two ways in which ranks on the host pass bytes, each over shared memory or over MPI.

namespace meshard::detail {

/// What comes with each message.
struct MessageHeader {
  enum class Form : std::uint8_t {
    nothing,
    staged,     ///< The message is the data.
    continued,  ///< The same, and the sender needs another round, which its peers cannot know.
    exposed,    ///< It says where the data lies in the sender's memory.
  };

  Signature signature;
  std::uint32_t bytes = 0;  ///< Of each message.
  Form form = Form::nothing;
  DType dtype = DType::f32;  ///< Of the data.
  std::uint16_t turn = 0;    ///< The wire's own.
};

/// The longest chunk for data that one rank writes to shared memory and another reads. They work
/// side by side from the second chunk on, so there should be several.
inline std::size_t pipelined_bytes(std::size_t bytes) {
  return std::max(2 * kPage, round_up(bytes / 8, kPage));
}

/// Moves bytes among the members of a group that share a node, in rounds. In a round, each fills
/// its outbox and posts. What a member has received is valid until it posts again.
/// Peers are numbered by their index among those neighbours.
class NodeChannel {
 public:
  enum class Pattern : bool {
    broadcast,  ///< One message, for all peers.
    scatter,    ///< A message for each peer.
  };

  NodeChannel() = default;
  NodeChannel(const NodeChannel&) = delete;
  NodeChannel& operator=(const NodeChannel&) = delete;
  virtual ~NodeChannel() = default;

  /// The most bytes in a message: a multiple of the cache line, and the same on all neighbours.
  [[nodiscard]] virtual std::size_t capacity(Pattern pattern) const = 0;

  /// Whether a peer can read what is lent.
  [[nodiscard]] virtual bool shares_memory() const = 0;

  /// Before a member fills its outbox, all peers must have posted all but this many of its rounds.
  /// With 0, a member must also wait for all of them before it leaves a call.
  [[nodiscard]] virtual int lead() const = 0;

  /// Where a message of the next round goes, if each has `bytes`. A broadcast ignores `peer`.
  [[nodiscard]] virtual std::byte* outbox(Pattern pattern, int peer, std::size_t bytes) = 0;

  virtual void post(const MessageHeader& header, Pattern pattern) = 0;

  /// Null until the peer has posted that round. Throws if it is known that it never will.
  [[nodiscard]] virtual const MessageHeader* header_from(int peer, std::uint64_t round) = 0;

  /// Of the round that this member posted last.
  [[nodiscard]] virtual const std::byte* inbox(Pattern pattern, int peer) const = 0;

  /// Tells peers, where that takes no communication, that this member will not post again.
  virtual void give_up() noexcept {}

  /// Takes back what a round that was given up has left with MPI.
  virtual void close() noexcept {}

  /// Throws if the peer is known to have given up. It may have reused what it had lent.
  virtual void check_peer(int /*peer*/) const {}
};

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
