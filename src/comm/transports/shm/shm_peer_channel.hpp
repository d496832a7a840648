#pragma once

#include "comm/transports/peer_channel.hpp"
#include "comm/transports/shm/flag_line.hpp"

namespace meshard::detail {

/// A PeerChannel in shared memory, for both directions between two ranks of a node. Each rank
/// writes only its own end: a ring of cells for its messages, and the count of the peer's messages
/// that it has taken. One thread at a time may use it. tests/models/shm_peer_channel.pml checks the
/// protocol.
class ShmPeerChannel final : public PeerChannel {
 public:
  /// The size of one end, which must start out zeroed. A rank has an end for each other member on
  /// its node, and their cells add up to about kCells chunks, so they shrink as the node grows.
  static std::size_t end_bytes(std::size_t chunk_bytes, std::size_t node_size);

  ShmPeerChannel(std::byte* own_end, std::byte* other_end, std::size_t end_bytes);

  /// Call this before each send or receive. The first call allocates the ring's pages.
  void open();

  [[nodiscard]] std::size_t capacity() const override { return cell_bytes_; }
  [[nodiscard]] std::byte* outbox(std::size_t bytes) override;
  void post(const MessageHeader& header) override;
  [[nodiscard]] bool flushed(bool taken) override;
  [[nodiscard]] const MessageHeader* peek() override;
  [[nodiscard]] const std::byte* inbox() const override;
  void take() override;

 private:
  static constexpr std::size_t kCells = 4;
  struct End;

  [[nodiscard]] std::byte* message(End& end, std::uint64_t turn, std::size_t bytes) const;
  void refresh_known_taken();

  End& own_;
  End& other_;
  std::size_t cell_bytes_;
  std::uint64_t posted_ = 0;
  std::uint64_t known_taken_ = 0;
  std::uint64_t taken_ = 0;
  bool is_open_ = false;
};

}  // namespace meshard::detail
