#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "comm/algorithms/host/direct_messages.hpp"
#include "comm/algorithms/store_policy.hpp"
#include "comm/transports/network/mpi_peer_channel.hpp"
#include "comm/transports/shm/node_channel.hpp"
#include "comm/transports/shm/shm_peer_channel.hpp"
#include "comm/transports/shm/zero_copy.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A group's sends and receives on the host. A transfer waits only for the previous one with the
/// same peer and direction, and not for the group's collectives.
///
/// `enqueue` runs on the thread that makes the call. Polling needs the HostBackend's lock.
class PointToPoint {
 public:
  /// How far a long transfer between nodes has come in choosing between staging and DirectMessages.
  enum class Way : std::uint8_t { staged, undecided, offered, direct };

  /// The state of one send or receive. An exchange has one of each.
  struct Half {
    std::uint32_t ticket = 0;  ///< The place in the order of issue, for this peer and direction.
    bool is_done = true;
    bool all_posted = false;
    Way way = Way::staged;
    PeerChannel* channel = nullptr;
    std::size_t done = 0;  ///< In elements.
    Location exposed{};    ///< For a zero-copy send: where the receiver reads the input.
    ProtocolTuner::Sample sample{};

    [[nodiscard]] bool is_active() const { return !is_done && channel != nullptr; }
  };

  struct Transfer {
    Half send;
    Half receive;

    [[nodiscard]] bool waits_for_a_peer() const { return send.is_active() || receive.is_active(); }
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
  // and the polls report what is wrong. They need the HostBackend's lock.
  bool send_at_once(const Call& call);
  bool receive_at_once(const Call& call);

  /// Gives the call its place in the order of issue.
  void enqueue(const Call& call, Transfer& transfer);

  [[nodiscard]] bool needs_mpi(const Call& call) const;

  /// Does a bounded piece of the work.
  Progress poll(const Call& call, Transfer& transfer);

  /// The context ranks that the transfer waits for.
  [[nodiscard]] std::vector<int> missing_ranks(const Call& call, const Transfer& transfer) const;

  [[nodiscard]] DirectMessages& direct() { return direct_; }

 private:
  struct Queue {
    std::uint32_t enqueued = 0;
    std::uint32_t finished = 0;

    [[nodiscard]] bool is_empty() const { return enqueued == finished; }
  };

  [[nodiscard]] bool shares_memory_with(int member) const;
  ShmPeerChannel* ring_for_short(std::size_t bytes, int member, const Queue& queue);
  bool open(Half& half, const Queue& queue, int member, std::size_t messages_expected);
  void finish(Half& half, Queue& queue, int member);
  bool advance_send(const Call& call, Half& half);
  bool advance_direct_send(const Call& call, Half& half);
  bool choose_way_to_receive(const Call& call, Half& half, const MessageHeader& first);
  bool post_next(const Call& call, Half& half);
  const MessageHeader* peek(PeerChannel& channel, int from) const;
  bool advance_receive(const Call& call, Half& half);
  static bool copy_to_self(const Call& call, Transfer& transfer);
  void check_peer(int member) const;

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
  std::vector<FlowControl> flows_;
};

}  // namespace meshard::detail
