#pragma once

#include <deque>
#include <vector>

#include "comm/transports/peer_channel.hpp"
#include "comm/transports/shm/flag_line.hpp"
#include "comm/transports/shm/node_layout.hpp"

namespace meshard::detail {

class PeerRings;

/// A PeerChannel in shared memory, for both directions between two ranks of a node. Each rank
/// writes only its own end: a ring of FlagLines for its messages, and the count of the peer's
/// messages that it has taken. A message that is too long for its FlagLine lies in one of the
/// sender's cells. One thread at a time may use it. tests/models/shm_peer_channel.pml checks the
/// protocol.
class ShmPeerChannel final : public PeerChannel {
 public:
  static constexpr std::size_t kLines = 4;
  struct End;

  ShmPeerChannel(PeerRings& rings, End& own, End& other, const std::byte* other_cells)
      : rings_(rings), own_(own), other_(other), other_cells_(other_cells) {}

  /// Call this before each send or receive. The first call allocates the ring's pages.
  void open();
  [[nodiscard]] bool is_open() const { return is_open_; }

  /// Whether `outbox` would give all these bytes, without allocating a page.
  [[nodiscard]] bool has_room_for(std::size_t bytes) const;

  /// Polls up to `spins` times more for a message, and fetches that many of its bytes meanwhile.
  [[nodiscard]] const MessageHeader* peek(int spins, std::size_t expected_bytes);

  [[nodiscard]] std::span<std::byte> outbox(std::size_t most_bytes) override;
  void post(const MessageHeader& header) override;
  [[nodiscard]] bool flushed(bool taken) override;
  [[nodiscard]] const MessageHeader* peek() override;
  [[nodiscard]] const std::byte* inbox() const override;
  void take() override;

  /// Gives back the cells of the messages that the peer has taken.
  void free_taken();

 private:
  PeerRings& rings_;
  End& own_;
  End& other_;
  const std::byte* other_cells_;
  std::array<std::byte*, kLines> cells_{};  ///< By FlagLine: the cell of its message, if any.
  std::uint64_t posted_ = 0;
  std::uint64_t known_taken_ = 0;
  std::uint64_t taken_ = 0;
  bool is_open_ = false;
};

/// A member's ShmPeerChannels, and the cells that they share. With cells for each peer, either the
/// memory would grow with the node, or the cells would shrink. One thread at a time may use it.
class PeerRings {
 public:
  /// The size of each member's part, which starts out zeroed.
  static std::size_t part_bytes(std::size_t chunk_bytes, std::size_t node_size);
  static std::size_t cell_bytes_of(std::size_t chunk_bytes, std::size_t node_size);

  PeerRings(std::byte* block, const NodeLayout& layout, int self, std::size_t chunk_bytes);
  PeerRings(const PeerRings&) = delete;
  PeerRings& operator=(const PeerRings&) = delete;
  ~PeerRings() = default;

  /// `peer` is an index in Members::local_members().
  ShmPeerChannel& channel(int peer) { return channels_[peer]; }

 private:
  friend class ShmPeerChannel;

  /// Null if all cells hold messages that have not been taken.
  std::byte* take_cell();

  std::size_t cell_bytes_;
  std::byte* cells_;
  std::size_t cell_count_;
  std::size_t cells_with_pages_ = 0;
  std::vector<std::byte*> free_cells_;
  std::deque<ShmPeerChannel> channels_;
};

}  // namespace meshard::detail
