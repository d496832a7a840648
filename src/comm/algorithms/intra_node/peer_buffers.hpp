#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "comm/algorithms/intra_node/rounds.hpp"
#include "comm/transports/shm/zero_copy.hpp"

namespace meshard::detail {

/// The buffers that the node's members have exposed in the running call. There are none between
/// calls. Using it needs the HostBackend's lock.
class PeerBuffers {
 public:
  PeerBuffers(Rounds& rounds, const ZeroCopy& zero_copy)
      : rounds_(rounds), zero_copy_(zero_copy), buffers_(rounds.size()) {}

  /// Empty for a peer that stages its data.
  const PeerBuffer& operator[](int peer) const { return buffers_[peer]; }

  /// Posts a round that exposes this member's buffer.
  void post(Location location, DType dtype) {
    std::memcpy(rounds_.channel().outbox(sizeof(location), kSenders), &location, sizeof(location));
    rounds_.post(MessageHeader::kZeroCopy, sizeof(location), dtype);
  }

  /// Notes the peer's buffer, if its message of this round was such a post.
  void note_posted(int peer) {
    const MessageHeader& header = rounds_.header_from(peer);
    if (peer == rounds_.self() || header.form != MessageHeader::kZeroCopy) return;
    Location location;
    std::memcpy(&location, rounds_.channel().inbox(peer, sizeof(location), kSenders),
                sizeof(location));
    note(peer, location, header.dtype);
  }

  /// The same for all peers, after a wait for all. Returns their forms together.
  MessageHeader::Form note_all_posted() {
    const MessageHeader::Form forms = rounds_.forms();
    for (int peer = 0; (forms & MessageHeader::kZeroCopy) != 0 && peer < rounds_.size(); ++peer)
      note_posted(peer);
    return forms;
  }

  void note(int peer, Location location, DType dtype) {
    buffers_[peer] = zero_copy_.follow(location, peer, dtype);
  }

  /// Call this after the last read. It throws if a peer may have reused its buffer too early.
  void drop() {
    for (int peer = 0; peer < rounds_.size(); ++peer) {
      if (std::exchange(buffers_[peer], {})) rounds_.channel().check_peer(peer);
    }
  }

  /// The last round of a call with zero-copy. A member that has exposed its buffer must not return
  /// until all peers have finished reading it.
  Coroutine finish(bool has_exposed) {
    drop();
    co_await rounds_.room();
    rounds_.post_nothing();
    const Awaiter peers_are_done = has_exposed ? rounds_.all() : rounds_.sent();
    co_await peers_are_done;
  }

 private:
  static constexpr auto kSenders = NodeChannel::Senders::any;

  Rounds& rounds_;
  const ZeroCopy& zero_copy_;
  std::vector<PeerBuffer> buffers_;
};

}  // namespace meshard::detail
