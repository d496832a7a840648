#pragma once

#include "comm/transports/message_header.hpp"

namespace meshard::detail {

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

  /// Throws if the peer is known to have given up. It may have reused what it had lent.
  virtual void check_peer(int /*peer*/) const {}
};

}  // namespace meshard::detail
