#include "comm/transports/network/mpi_peer_channel.hpp"

#include <algorithm>
#include <cstring>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

MpiPeerChannel::MpiPeerChannel(const GroupChannel& channel, std::size_t capacity)
    : channel_(channel),
      capacity_(capacity),
      cells_(make_shared_bytes(kCells * (sizeof(MessageHeader) + capacity))) {
  requests_.fill(MPI_REQUEST_NULL);
}

void MpiPeerChannel::open(int peer, FlowControl& flow, std::size_t messages) {
  peer_ = peer;
  flow_ = &flow;
  expected_ = messages;
  started_ = 0;
  taken_ = 0;
}

MpiPeerChannel::~MpiPeerChannel() {
  for (MPI_Request& request : requests_)
    channel_.endpoint().abandon(request, /*receives=*/expected_ > 0, cells_);
}

std::span<std::byte> MpiPeerChannel::outbox(std::size_t most_bytes) {
  const std::size_t bytes = std::min(most_bytes, capacity_);
  if (!test(requests_[started_ % kCells]) || !flow_->may_send(bytes)) return {};
  return {&cells_.get()[offset_of(started_) + sizeof(MessageHeader)], bytes};
}

void MpiPeerChannel::post(const MessageHeader& header) {
  std::byte* cell = &cells_.get()[offset_of(started_)];
  MessageHeader stamped = header;
  stamped.turn = static_cast<std::uint16_t>(channel_.cycle());
  std::memcpy(cell, &stamped, sizeof(MessageHeader));
  flow_->count_sent(channel_, peer_, header.bytes);
  channel_.send(Traffic::message, cell, sizeof(MessageHeader) + header.bytes, peer_,
                requests_[started_++ % kCells]);
}

bool MpiPeerChannel::flushed(bool /*taken*/) {
  return std::all_of(requests_.begin(), requests_.end(), test);
}

const MessageHeader* MpiPeerChannel::peek() {
  for (; started_ < std::min(expected_, taken_ + kCells); ++started_) {
    channel_.receive(Traffic::message, &cells_.get()[offset_of(started_)],
                     sizeof(MessageHeader) + capacity_, peer_, requests_[started_ % kCells]);
  }
  if (!test(requests_[taken_ % kCells])) return nullptr;
  const auto* header = reinterpret_cast<const MessageHeader*>(&cells_.get()[offset_of(taken_)]);
  if (header->turn != static_cast<std::uint16_t>(channel_.cycle())) {
    fail(ErrorCode::mismatch,
         "rank {} has sent a message on a group that has since been dropped, and no rank has "
         "received it",
         channel_.ranks()[peer_]);
  }
  return header;
}

const std::byte* MpiPeerChannel::inbox() const {
  return &cells_.get()[offset_of(taken_) + sizeof(MessageHeader)];
}

void MpiPeerChannel::take() {
  flow_->count_received(
      channel_, peer_,
      reinterpret_cast<const MessageHeader*>(&cells_.get()[offset_of(taken_)])->bytes);
  ++taken_;
}

std::size_t MpiPeerChannel::offset_of(std::size_t message) const {
  return message % kCells * (sizeof(MessageHeader) + capacity_);
}

}  // namespace meshard::detail
