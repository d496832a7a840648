#pragma once

#include "comm/transports/message_header.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Moves bytes among the members of a group that share a node, in rounds. In a round, each member
/// fills its outbox and posts it. What a member has received stays valid until that member posts
/// again. A peer is given by its index in Members::local_members(). One thread at a time may use
/// the channel.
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

  /// The most bytes in a message: a multiple of the cache line, and equal on all members of the
  /// node.
  [[nodiscard]] virtual std::size_t capacity(Pattern pattern) const = 0;

  /// Whether peers can read this member's buffers in place (zero-copy).
  [[nodiscard]] virtual bool shares_memory() const = 0;

  /// How many rounds a member may run ahead. A member that has posted round r may fill its next
  /// outbox once all peers have posted round r - lead(). With a lead of 0, a member must also wait
  /// for all peers before it leaves a call.
  [[nodiscard]] virtual int lead() const = 0;

  /// Where to write the next round's message for `peer`. All messages of that round have `bytes`
  /// bytes. A broadcast ignores `peer`.
  [[nodiscard]] virtual std::byte* outbox(Pattern pattern, int peer, std::size_t bytes) = 0;

  virtual void post(const MessageHeader& header, Pattern pattern) = 0;

  /// Null until the peer has posted that round. Throws if it is known that it never will.
  [[nodiscard]] virtual const MessageHeader* header_from(int peer, std::uint64_t round) = 0;

  /// The peer's message in the round that this member posted last.
  [[nodiscard]] virtual const std::byte* inbox(Pattern pattern, int peer) const = 0;

  /// Tells the peers that this member will not post again, and why, if the channel can do so
  /// without sending a message.
  virtual void give_up(const Error& /*cause*/) noexcept {}

  /// Throws if the peer is known to have given up. Call this after reading a peer's buffer in
  /// place, because a peer that has given up may have reused the buffer.
  virtual void check_peer(int /*peer*/) const {}
};

}  // namespace meshard::detail
