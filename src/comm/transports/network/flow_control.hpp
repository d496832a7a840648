#pragma once

#include <mpi.h>

#include <algorithm>
#include <cstdint>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

/// Bounds how far this rank's messages to one peer run ahead of that peer's receives, over all
/// calls of a group. One thread at a time may use it.
///
/// Both ends divide the stream of messages into windows of kWindow bytes. The sender ends each
/// window with a marker, which is an empty synchronous send, and does not end the next window until
/// the receiver has matched that marker. So the sender is at most two windows ahead, and never
/// waits for a receiver that keeps up.
class FlowControl {
 public:
  /// Whether a message of this size may be sent now.
  [[nodiscard]] bool may_send(std::size_t bytes) {
    return sent_ + weight_of(bytes) < kWindow || test(marker_);
  }

  void count_sent(const GroupChannel& channel, int peer, std::size_t bytes) {
    if (!ends_window(sent_, bytes)) return;
    channel.send(Traffic::flow_control, nullptr, 0, peer, marker_, /*synchronous=*/true);
  }

  void count_received(const GroupChannel& channel, int peer, std::size_t bytes) {
    if (!ends_window(received_, bytes)) return;
    MPI_Request request = MPI_REQUEST_NULL;
    channel.receive(Traffic::flow_control, nullptr, 0, peer, request);
    // The marker was sent before the message, and has no buffer to wait for.
    check_mpi(MPI_Request_free(&request), "MPI_Request_free");
  }

  void close(Endpoint& endpoint) noexcept {
    endpoint.abandon(marker_, /*receives=*/false, nullptr);
  }

 private:
  static constexpr std::size_t kWindow = kMostUnexpectedBytes / 2;

  static std::size_t weight_of(std::size_t bytes) {
    return std::max(bytes, kMostUnexpectedBytes / kMostUnexpectedMessages);
  }

  static bool ends_window(std::uint32_t& counted, std::size_t bytes) {
    counted += static_cast<std::uint32_t>(weight_of(bytes));
    if (counted < kWindow) return false;
    counted = 0;
    return true;
  }

  std::uint32_t sent_ = 0;
  std::uint32_t received_ = 0;
  MPI_Request marker_ = MPI_REQUEST_NULL;
};

}  // namespace meshard::detail
