#pragma once

#include "comm/transports/peer_channel.hpp"
#include "comm/transports/shm/flag_line.hpp"

namespace meshard::detail {

/// Both directions between two ranks of a node. Each writes only its own end: a ring of cells, and
/// the number of the other's messages that it has taken.
class ShmPeerChannel final : public PeerChannel {
 public:
  /// A rank's ends towards all its neighbours share a fixed amount of memory, which starts zeroed.
  static std::size_t end_bytes(std::size_t chunk_bytes, std::size_t neighbours);

  ShmPeerChannel(std::byte* own_end, std::byte* other_end, std::size_t end_bytes);

  /// Before each send or receive. The ring takes no memory until the first.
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
  void look_at_the_receiver();

  End& own_;
  End& other_;
  std::size_t cell_bytes_;
  std::uint64_t posted_ = 0;
  std::uint64_t known_taken_ = 0;
  std::uint64_t taken_ = 0;
  bool is_open_ = false;
};

}  // namespace meshard::detail
