#include "comm/mpi/mpi_pipe.hpp"

#include <algorithm>
#include <cstring>

#include "comm/mpi/check.hpp"
#include "comm/mpi/traffic.hpp"

namespace meshard::detail {

MpiPipe::MpiPipe(MPI_Comm comm, std::size_t capacity)
    : comm_(comm), capacity_(capacity), cells_(kCells * (sizeof(Note) + capacity)) {
  requests_.fill(MPI_REQUEST_NULL);
}

void MpiPipe::open(int peer, FlowControl& flow, std::size_t messages) {
  peer_ = peer;
  flow_ = &flow;
  expected_ = messages;
  started_ = 0;
  taken_ = 0;
}

void MpiPipe::close() noexcept {
  for (MPI_Request& request : requests_) let_go(request, /*receives=*/expected_ > 0);
}

std::byte* MpiPipe::outbox(std::size_t bytes) {
  return test(requests_[started_ % kCells]) && flow_->may_send(bytes)
             ? &cells_[offset_of(started_) + sizeof(Note)]
             : nullptr;
}

void MpiPipe::post(const Note& note) {
  std::byte* cell = &cells_[offset_of(started_)];
  std::memcpy(cell, &note, sizeof(Note));
  flow_->count_sent(comm_, peer_, note.bytes);
  check_mpi(MPI_Isend(cell, static_cast<int>(sizeof(Note) + note.bytes), MPI_BYTE, peer_, pipe_tag,
                      comm_, &requests_[started_++ % kCells]),
            "MPI_Isend");
}

bool MpiPipe::flushed(bool /*taken*/) {
  return std::all_of(requests_.begin(), requests_.end(), test);
}

const Note* MpiPipe::peek() {
  for (; started_ < std::min(expected_, taken_ + kCells); ++started_) {
    check_mpi(MPI_Irecv(&cells_[offset_of(started_)], static_cast<int>(sizeof(Note) + capacity_),
                        MPI_BYTE, peer_, pipe_tag, comm_, &requests_[started_ % kCells]),
              "MPI_Irecv");
  }
  if (!test(requests_[taken_ % kCells])) return nullptr;
  return reinterpret_cast<const Note*>(&cells_[offset_of(taken_)]);
}

const std::byte* MpiPipe::inbox() const { return &cells_[offset_of(taken_) + sizeof(Note)]; }

void MpiPipe::take() {
  flow_->count_received(comm_, peer_,
                        reinterpret_cast<const Note*>(&cells_[offset_of(taken_)])->bytes);
  ++taken_;
}

std::size_t MpiPipe::offset_of(std::size_t message) const {
  return message % kCells * (sizeof(Note) + capacity_);
}

}  // namespace meshard::detail
