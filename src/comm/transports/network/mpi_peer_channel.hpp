#pragma once

#include <mpi.h>

#include <array>

#include "comm/transports/network/flow_control.hpp"
#include "comm/transports/peer_channel.hpp"
#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// A PeerChannel over MPI. It serves one send call or one receive call, with up to kCells MPI
/// messages in flight, and can then be opened again for any peer. One thread at a time may use it.
class MpiPeerChannel final : public PeerChannel {
 public:
  MpiPeerChannel(const GroupChannel& channel, std::size_t capacity);
  ~MpiPeerChannel() override;

  /// `messages` is the number of messages to receive, or 0 for a send.
  void open(int peer, FlowControl& flow, std::size_t messages);
  /// Raises the number of messages to receive, counted from `open`.
  void expect(std::size_t messages) { expected_ = messages; }

  [[nodiscard]] std::span<std::byte> outbox(std::size_t most_bytes) override;
  void post(const MessageHeader& header) override;
  [[nodiscard]] bool flushed(bool taken) override;
  [[nodiscard]] const MessageHeader* peek() override;
  [[nodiscard]] const std::byte* inbox() const override;
  void take() override;

 private:
  static constexpr std::size_t kCells = 4;

  [[nodiscard]] std::size_t offset_of(std::size_t message) const;

  const GroupChannel& channel_;
  std::size_t capacity_;
  SharedBytes cells_;
  std::array<MPI_Request, kCells> requests_{};
  int peer_ = 0;
  FlowControl* flow_ = nullptr;  ///< For `peer_`.
  std::size_t expected_ = 0;
  std::size_t started_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace meshard::detail
