#include "comm/transports/network/mpi_peer_channel.hpp"

#include <algorithm>
#include <cstring>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

MpiPeerChannel::MpiPeerChannel(MPI_Comm comm, std::size_t capacity)
    : comm_(comm), capacity_(capacity), cells_(kCells * (sizeof(MessageHeader) + capacity)) {
  requests_.fill(MPI_REQUEST_NULL);
}

void MpiPeerChannel::open(int peer, FlowControl& flow, std::size_t messages) {
  peer_ = peer;
  flow_ = &flow;
  expected_ = messages;
  started_ = 0;
  taken_ = 0;
}

void MpiPeerChannel::close() noexcept {
  for (MPI_Request& request : requests_) let_go(request, /*receives=*/expected_ > 0);
}

std::byte* MpiPeerChannel::outbox(std::size_t bytes) {
  return test(requests_[started_ % kCells]) && flow_->may_send(bytes)
             ? &cells_[offset_of(started_) + sizeof(MessageHeader)]
             : nullptr;
}

void MpiPeerChannel::post(const MessageHeader& header) {
  std::byte* cell = &cells_[offset_of(started_)];
  std::memcpy(cell, &header, sizeof(MessageHeader));
  flow_->count_sent(comm_, peer_, header.bytes);
  check_mpi(MPI_Isend(cell, static_cast<int>(sizeof(MessageHeader) + header.bytes), MPI_BYTE, peer_,
                      message_tag, comm_, &requests_[started_++ % kCells]),
            "MPI_Isend");
}

bool MpiPeerChannel::flushed(bool /*taken*/) {
  return std::all_of(requests_.begin(), requests_.end(), test);
}

const MessageHeader* MpiPeerChannel::peek() {
  for (; started_ < std::min(expected_, taken_ + kCells); ++started_) {
    check_mpi(
        MPI_Irecv(&cells_[offset_of(started_)], static_cast<int>(sizeof(MessageHeader) + capacity_),
                  MPI_BYTE, peer_, message_tag, comm_, &requests_[started_ % kCells]),
        "MPI_Irecv");
  }
  if (!test(requests_[taken_ % kCells])) return nullptr;
  return reinterpret_cast<const MessageHeader*>(&cells_[offset_of(taken_)]);
}

const std::byte* MpiPeerChannel::inbox() const {
  return &cells_[offset_of(taken_) + sizeof(MessageHeader)];
}

void MpiPeerChannel::take() {
  flow_->count_received(comm_, peer_,
                        reinterpret_cast<const MessageHeader*>(&cells_[offset_of(taken_)])->bytes);
  ++taken_;
}

std::size_t MpiPeerChannel::offset_of(std::size_t message) const {
  return message % kCells * (sizeof(MessageHeader) + capacity_);
}

}  // namespace meshard::detail
