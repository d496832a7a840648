#pragma once

#include <vector>

#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"
#include "comm/algorithms/slice_leaders.hpp"
#include "comm/descriptors/tree_walk.hpp"

namespace meshard::detail {

/// The first step of every collective across nodes. Each node's first member is its leader. The
/// leader collects the signatures of its node, merges them with the other leaders' along a tree,
/// and broadcasts the result on its node. Every call sends this same pattern of messages, so ranks
/// that make different calls do not hang, and all throw the mismatch.
///
/// A short call's data travels with the signatures, and the call needs no other step. Using it
/// needs the HostBackend's lock.
class LeaderExchange {
 public:
  /// `capacity` is the smallest broadcast capacity of any node's channel.
  LeaderExchange(Rounds& rounds, const Members& members, const SliceLeaders& slice_leaders,
                 const GroupChannel& channel, std::size_t capacity);
  LeaderExchange(const LeaderExchange&) = delete;
  LeaderExchange& operator=(const LeaderExchange&) = delete;
  ~LeaderExchange();

  /// The most data that can travel with the signatures.
  [[nodiscard]] std::size_t most_data_bytes() const { return most_data_bytes_; }

  /// Throws on all members if any two disagree.
  Coroutine run(const Call& call, bool with_data);

 private:
  struct Header;

  void post_own(const Call& call, ConstView data);
  void merge_node(const Call& call, ConstView data);
  Coroutine exchange_along_tree(const Call& call);
  void merge(const Call& call, std::vector<std::byte>& left, const std::vector<std::byte>& right);
  void write_output(const Call& call, const std::byte* data) const;

  Rounds& rounds_;
  const Members& members_;
  const SliceLeaders& slice_leaders_;
  std::vector<TreeStep> steps_;
  MessageBatch messages_;
  std::size_t most_data_bytes_;
  /// On a leader: what it has merged so far, and its peer's latest message. Each is a Header
  /// followed by data.
  std::vector<std::byte> merged_;
  std::vector<std::byte> received_;
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
