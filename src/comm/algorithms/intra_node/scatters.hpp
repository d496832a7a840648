#pragma once

#include <vector>

#include "comm/algorithms/intra_node/peer_buffers.hpp"
#include "comm/algorithms/store_policy.hpp"

namespace meshard::detail {

/// A long scatter or all_to_all, or any call with pair counts, among the members of a node. In a
/// group that spans nodes, it does the part of an all_to_all that stays on this node.
///
/// A member's message starts with a directory that has an entry for each peer. The sender fills its
/// round with pieces for as many peers as fit, nearest first, and no piece is shorter than
/// NodeLayout::least_piece_bytes unless its slice is. So pieces do not shrink as the node grows,
/// and peers without data take no room. A member that exposes its input lists where each slice
/// lies.
///
/// Using it needs the HostBackend's lock.
class Scatters {
 public:
  Scatters(Rounds& rounds, const Members& members, const ZeroCopy& zero_copy, PeerBuffers& peers,
           StorePolicy stores, std::size_t chunk_bytes);

  /// Rounds::begin must have been called.
  Coroutine run(const Call& call);

 private:
  struct Entry;
  struct Plan;

  [[nodiscard]] Plan make_plan(const Call& call);
  /// Returns the elements of a full piece.
  std::size_t post_round(Plan& plan, bool is_first);
  Awaiter arrival_from(int source);
  void read_from(const Plan& plan, int peer, bool is_first);
  void copy_own(Plan& plan, std::size_t count) const;
  [[nodiscard]] int peer_at(int distance) const {
    return self_ + distance - (self_ + distance < size_ ? 0 : size_);
  }

  Rounds& rounds_;
  NodeChannel& channel_;
  const Members& members_;
  const ZeroCopy& zero_copy_;
  PeerBuffers& peers_;
  StorePolicy stores_;
  std::size_t least_piece_bytes_;
  int self_;
  int size_;
  // By peer, in elements.
  std::vector<std::size_t> sent_;
  std::vector<std::size_t> received_;

  struct {
    ProtocolTuner all_to_all, scatter, with_cast, in_place;
  } tuners_;
};

}  // namespace meshard::detail
