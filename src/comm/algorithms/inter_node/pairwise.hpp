#pragma once

#include <deque>
#include <span>

#include "comm/algorithms/inter_node/direct_buffers.hpp"
#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/network_plan.hpp"
#include "comm/algorithms/intra_node/scatters.hpp"

namespace meshard::detail {

/// A long all_to_all, gather or scatter across nodes, or any call with pair counts. Each byte has
/// one receiver, so it goes straight there, and an empty slice costs no message. At distance d,
/// member r sends to r + d and receives from r - d. All members go through the distances, and
/// through the pieces of each slice, in the same order, with a few messages in flight in each
/// direction. A few distances take turns, since a TCP connection that starts on a busy link is slow
/// to fill it.
///
/// Using it needs the HostBackend's lock.
class Pairwise final : public WaitCondition {
 public:
  /// `on_node` is null for a member that is alone on its node.
  Pairwise(Scatters* on_node, const Members& members, const GroupChannel& channel,
           const NetworkPlan& plan, StorePolicy stores);

  static std::size_t memory_bytes(const NetworkPlan& plan) { return 2 * kCells * plan.cell_bytes; }

  static DirectAccess usable(const Call& call) {
    return {.input = call.input.dtype() == call.transfer_dtype(),
            .output = call.output.dtype() == call.transfer_dtype()};
  }

  /// The members must have agreed on the call, and on its counts.
  Coroutine run(const Call& call, DirectAccess direct, std::span<std::byte> memory);

  void abandon(const BufferKeeper& keeper);

  /// Whether the oldest send or the oldest receive has finished, or the part inside the node can go
  /// on.
  bool is_met() override;
  std::vector<int> missing_ranks() override;

 private:
  struct Flow;

  static constexpr int kPeersAtOnce = 4;
  static constexpr std::size_t kCells = NetworkPlan::kPairwiseMessages;

  /// A receive that has been started, and its place in the order of messages.
  struct Receive {
    View target;
    int first_distance = 0;
    std::size_t offset = 0;
  };

  /// The sends or the receives. Message n uses cell n % kCells.
  struct Queue {
    [[nodiscard]] bool is_empty() const { return finished == started; }
    [[nodiscard]] bool is_full() const { return started - finished == messages.size(); }
    [[nodiscard]] MessageBatch& oldest() { return messages[finished % messages.size()]; }
    [[nodiscard]] bool oldest_is_done() { return !is_empty() && oldest().is_met(); }

    std::deque<MessageBatch> messages;
    std::size_t started = 0;
    std::size_t finished = 0;
    // Where the next message starts.
    int first_distance = 0;  ///< Of the peers that take turns.
    int distance = 0;
    std::size_t offset = 0;
    bool has_further_piece = false;  ///< Whether one of those peers has data after this offset's.
  };

  /// Moves the queue to its next piece that is not empty, and returns that peer, or kNobody.
  int next_peer(const Flow& flow, Queue& queue, bool sends) const;
  [[nodiscard]] bool is_far_ahead(const Flow& flow) const;
  void start_messages(const Flow& flow);
  void finish_messages(const Flow& flow);

  Scatters* on_node_;
  const Members& members_;
  const GroupChannel& channel_;
  const NetworkPlan& plan_;
  StorePolicy stores_;
  MessageBatch go_ahead_;
  /// Runs the part inside the node in turn with the messages, which MPI moves only while polled.
  CoroutineRunner node_part_;
  Queue sends_;
  Queue receives_;
  std::array<Receive, kCells> receive_in_cell_;
};

}  // namespace meshard::detail
