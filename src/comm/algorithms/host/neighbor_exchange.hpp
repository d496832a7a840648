#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "comm/algorithms/host/host_context.hpp"
#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/transports/shm/node_channel.hpp"
#include "comm/transports/shm/zero_copy.hpp"
#include "core/shared_bytes.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A group's neighbor_exchange on the host. Each message has memory of its own, so sending never
/// waits, and a member hears only from its neighbors.
///
/// On a node, the sender packs into a mailbox in shared memory, and counts the packed pieces in its
/// flag. Runs take turns on two mailboxes, and need no acknowledgement: a member starts run r + 2
/// only after its neighbors have posted in run r + 1, which they do only after they have unpacked
/// run r. tests/models/neighbor_exchange.pml checks that. Other neighbors get MPI messages.
///
/// If two neighbors both make the whole call, on arrays in shared memory, each offers its arrays
/// instead and reads the other's, which saves a copy. Its flag then counts all pieces once it has
/// read.
///
/// Runs, and the halves of a run, come one after the other. Using it needs the HostBackend's lock.
class NeighborExchange {
 public:
  /// Collective. `node` is null if the member shares no memory with others.
  NeighborExchange(HostContext& context, const GroupServices& group, const NodeChannel* node,
                   bool nodes_share_memory, const ZeroCopy& zero_copy,
                   const NeighborPattern& pattern);
  NeighborExchange(const NeighborExchange&) = delete;
  NeighborExchange& operator=(const NeighborExchange&) = delete;
  ~NeighborExchange();

  [[nodiscard]] bool needs_mpi() const { return !remote_.empty(); }

  /// Does a bounded piece of the work.
  Progress poll(const NeighborWork& work);

  /// The context ranks that the run waits for.
  [[nodiscard]] std::vector<int> missing_ranks();

 private:
  enum class Way : std::uint8_t { packed, offered, read };

  struct Link {
    Neighbor sizes;
    std::size_t room = 0;  ///< The bytes of a mailbox, or of a buffer.
    // On the node: the first of two mailboxes. Otherwise: the one buffer.
    std::byte* outgoing = nullptr;
    std::byte* incoming = nullptr;
    MessageBatch* arrival = nullptr;  ///< Null on the node.
    int local_index = -1;             ///< On the node: the neighbor's.
    // Of this run:
    Way way = Way::packed;
    std::size_t unpacked = 0;

    [[nodiscard]] bool is_on_node() const { return local_index >= 0; }
  };

  void connect_node(HostContext& context, Bootstrap& setup);
  void connect_network();
  [[nodiscard]] std::byte* mailbox(const Link& link, std::byte* first) const;
  [[nodiscard]] std::uint64_t stamp() const;
  void start(const NeighborWork& work);
  bool locate_arrays(const NeighborWork& work);
  void set_flag(const Link& link, std::uint64_t progress) const;
  [[nodiscard]] std::optional<std::uint64_t> flag_from(const Link& link) const;
  bool settle_offers(const NeighborWork& work);
  void pack_next(const NeighborWork& work);
  bool unpack_arrived(const NeighborWork& work);
  std::size_t arrived(const Link& link);

  const Members& members_;
  std::shared_ptr<GroupChannel> channel_;
  const NodeChannel* node_;
  const ZeroCopy& zero_copy_;
  std::size_t pieces_;
  /// Of the arrays, in this run. A mailbox has them after its flag, and then the message.
  std::vector<std::uint64_t> locations_;
  std::size_t header_bytes_;
  std::size_t message_bytes_;  ///< The longest MPI message.
  int spins_;
  std::vector<Link> links_;
  SharedMemory mailboxes_;
  SharedBytes buffers_;
  std::deque<MessageBatch> remote_;  ///< The receives from each neighbor on another node.
  MessageBatch sends_;
  std::uint64_t run_ = 0;
  bool is_running_ = false;
  bool is_reverse_ = false;
  std::size_t packed_ = 0;
};

}  // namespace meshard::detail
