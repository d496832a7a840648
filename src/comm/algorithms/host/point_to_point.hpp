#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "comm/algorithms/host/direct_messages.hpp"
#include "comm/algorithms/host/message_matching.hpp"
#include "comm/algorithms/store_policy.hpp"
#include "comm/transports/network/mpi_peer_channel.hpp"
#include "comm/transports/shm/node_channel.hpp"
#include "comm/transports/shm/shm_peer_channel.hpp"
#include "comm/transports/shm/zero_copy.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A group's sends and receives on the host. A send waits only for the previous one to the same
/// peer, a receive only for its message, and neither for the group's collectives.
///
/// Using it needs the HostBackend's lock.
class PointToPoint {
 public:
  /// How far a long transfer between nodes has come in choosing between staging and DirectMessages.
  enum class Way : std::uint8_t { staged, undecided, offered, direct };

  /// The state of one send or receive. An exchange has one of each.
  struct Half {
    std::uint32_t ticket = 0;  ///< The place in the order of issue, for this peer and direction.
    bool is_done = true;
    std::uint64_t id = 0;  ///< Of a receive, in the MessageMatching.
    // The rest is for a send.
    bool all_posted = false;
    Way way = Way::staged;
    PeerChannel* channel = nullptr;
    std::size_t done = 0;  ///< In elements.
    Location exposed{};    ///< With zero-copy: where the receiver reads the input.
    ProtocolTuner::Sample sample{};
  };

  struct Transfer {
    Half send;
    Half receive;
  };

  /// `channel` is null if the group shares no memory on this node. Its block also holds the rings.
  PointToPoint(const Members& members, const NodeChannel* channel, const ZeroCopy& zero_copy,
               const GroupChannel& network, std::size_t chunk_bytes, bool has_fast_network,
               int spins, StorePolicy stores);
  PointToPoint(const PointToPoint&) = delete;
  PointToPoint& operator=(const PointToPoint&) = delete;
  ~PointToPoint();

  // A blocking call with short messages inside the node needs no Transfer, unless it must wait.
  // These two return whether that half of the call is done. If one is not, `enqueue` must follow,
  // and the polls report what is wrong.
  bool send_at_once(const Call& call);
  bool receive_at_once(const Call& call);

  /// Gives the call its place in the order of issue.
  void enqueue(const Call& call, Transfer& transfer);

  [[nodiscard]] bool needs_mpi(const Call& call) const;

  /// Does a bounded piece of the work.
  Progress poll(const Call& call, Transfer& transfer);

  /// False for a transfer that waits only for earlier ones, which have deadlines of their own.
  [[nodiscard]] bool waits_for_a_peer(const Call& call, const Transfer& transfer);

  /// The context ranks that the transfer waits for.
  [[nodiscard]] std::vector<int> missing_ranks(const Call& call, const Transfer& transfer);

  [[nodiscard]] DirectMessages& direct() { return direct_; }
  [[nodiscard]] const MessageMatching& matching() const { return matching_; }

  /// What Call::balance has left out, for the open-ended receives that have finished.
  [[nodiscard]] std::uint64_t late_balance() const { return late_balance_; }

 private:
  struct Queue {
    std::uint32_t enqueued = 0;
    std::uint32_t finished = 0;

    [[nodiscard]] bool is_empty() const { return enqueued == finished; }
  };

  /// The message that is next in a sender's stream.
  struct Inbound {
    PeerChannel* channel = nullptr;
    MessageMatching::Unexpected* unexpected = nullptr;  ///< If it is being copied out.
    std::size_t done = 0;                               ///< In elements.
    bool is_taken = false;                              ///< By a receive, or to be copied out.
    Way way = Way::staged;
    std::uint64_t taker = 0;  ///< That receive.
    int looks = 0;            ///< By others, while the receive has not started.
  };

  /// The bytes of a zero-copy transfer that one poll copies.
  static constexpr std::size_t kZeroCopyPiece = std::size_t{512} * 1024;

  [[nodiscard]] bool shares_memory_with(int member) const;
  Queue& queue_of(int from) { return from == kAnySource ? from_any_ : receives_[from]; }
  ShmPeerChannel* ring_for_short(std::size_t bytes, int member, const Queue& queue);
  PeerChannel& open(int member, std::size_t messages_expected);
  void release(PeerChannel& channel, int member);
  bool advance_send(const Call& call, Half& half);
  bool advance_direct_send(const Call& call, Half& half);
  bool post_next(const Call& call, Half& half);
  void finish_send(const Call& call, Half& half);
  static bool copy_to_self(const Call& call, Transfer& transfer);
  void check_peer(int member) const;

  // receives.cpp
  bool advance_receive(const Call& call, Half& half);
  void finish_receive(const Call& call, Half& half);
  [[nodiscard]] View output_for(const Call& call, const MessageMatching::Receive& receive) const;
  bool listen(const Call& call, std::uint64_t id);
  bool listen_to_all(const Call& call, std::uint64_t id);
  bool look_at(const Call& call, int source);
  bool set_aside_for_late_receive(int source);
  bool pull_unexpected(int source);
  void choose_way(int source, View output, bool is_offer, bool may_be_direct);
  Progress pull(int source, View output, bool may_be_direct, kernels::host::Stores stores);
  Progress close(int source);
  const MessageHeader* peek(PeerChannel& channel, int from) const;

  const Members& members_;
  const NodeChannel* channel_;
  const ZeroCopy& zero_copy_;
  const GroupChannel& network_;
  std::size_t mpi_capacity_;
  /// Longer transfers between nodes may be direct.
  std::size_t longest_staged_;
  int spins_;
  StorePolicy stores_;
  /// Whether the next call to be enqueued has sent its message already.
  bool has_sent_at_once_ = false;
  DirectMessages direct_;
  std::array<ProtocolTuner, 2> tuners_;  ///< For sends, and for exchanges.
  std::optional<PeerRings> rings_;
  std::deque<MpiPeerChannel> mpi_channels_;  ///< As many as were ever in use at once.
  std::vector<MpiPeerChannel*> idle_channels_;
  std::vector<Queue> sends_;  ///< By member.
  std::vector<Queue> receives_;
  std::vector<Inbound> inbound_;
  std::vector<FlowControl> flows_;
  Queue from_any_;
  std::vector<int> open_senders_;  ///< Those on other nodes whose Inbound has a channel.
  std::size_t turn_ = 0;
  MessageMatching matching_;
  std::uint64_t late_balance_ = 0;
};

}  // namespace meshard::detail
