#pragma once

#include <vector>

#include "comm/algorithms/inter_node/agreement.hpp"
#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/tree_sum.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"
#include "comm/descriptors/tree_walk.hpp"

namespace meshard::detail {

/// The first step of every collective of three or more ranks across nodes. Each node's first member
/// is its leader. The leader collects the signatures of its node, merges them with the other
/// leaders' along a tree, and broadcasts the result on its node. Every call sends this same pattern
/// of messages, so ranks that make different calls do not hang, and all throw the mismatch.
///
/// A short call's data travels with the signatures, and the call needs no other step. Using it
/// needs the HostBackend's lock.
class LeaderExchange {
 public:
  /// `rounds` is null for a member that is alone on its node. Without `nodes_add`, the terms of a
  /// reduction are gathered, and added by `sum` at the end.
  LeaderExchange(Rounds* rounds, const Members& members, const GroupChannel& channel,
                 std::size_t most_data_bytes, TreeSum& sum, bool nodes_add);

  /// Throws on all members if any two disagree. With an `agreement`, that is merged with those of
  /// all others. Without one, the call's data moves.
  Coroutine run(const Call& call, Agreement* agreement);

  void abandon(const BufferKeeper& keeper) { messages_.abandon(keeper); }
  /// What the messages lie in.
  [[nodiscard]] const SharedBytes& memory() const { return memory_; }

 private:
  struct Header;

  /// What a member gives to its leader: its data, or its Agreement.
  struct Payload {
    ConstView own;
    DType dtype;
    std::size_t room;  ///< The bytes of the longest.
    NodeChannel::Senders senders;
  };

  [[nodiscard]] Payload payload_of(const Call& call, const Agreement* agreement) const;
  void post(const Payload& payload);
  void take_arrival(const Call& call, bool has_data, TreeStep::Arrival arrival);
  void merge_node(const Call& call, const Payload& payload, bool has_data);
  void merge(const Call& call, bool has_data, std::byte* left, const std::byte* right) const;
  void write_output(const Call& call, const std::byte* data);

  Rounds* rounds_;
  const Members& members_;
  TreeSum& sum_;
  bool nodes_add_;
  std::vector<TreeStep> steps_;
  MessageBatch messages_;
  std::size_t capacity_;
  SharedBytes memory_;
  /// On a leader: what it has merged so far, and its peer's latest message. Each is a Header
  /// followed by a payload.
  std::byte* merged_;
  std::byte* received_;
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
