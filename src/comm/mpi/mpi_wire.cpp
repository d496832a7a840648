#include "comm/mpi/mpi_wire.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "comm/mpi/check.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kHeader = round_up(sizeof(Note), kCacheLine);

// A rank's messages of one round add up to this many chunks, so that its memory stays bounded
// until messages would get too short to be worth sending.
constexpr std::size_t kChunksPerRound = 8;
constexpr std::size_t kShortestMessage = 1024;

std::size_t message_capacity(std::size_t chunk_bytes, std::size_t size) {
  const std::size_t share = std::max(kChunksPerRound * chunk_bytes / size, kShortestMessage);
  return round_down(std::min(share, chunk_bytes), kCacheLine);
}

}  // namespace

MpiWire::MpiWire(MPI_Comm comm, const Members& members, std::size_t chunk_bytes, bool any_thread)
    : comm_(comm),
      self_(members.self),
      size_(members.size()),
      any_thread_(any_thread),
      capacity_(message_capacity(chunk_bytes, size_)),
      outgoing_(offset_of(size_)),
      incoming_(offset_of(size_)),
      requests_(2 * static_cast<std::size_t>(size_), MPI_REQUEST_NULL) {}

std::byte* MpiWire::outbox(Pattern pattern, int peer) { return outgoing(pattern, peer) + kHeader; }

// The messages leave in poll, which only threads that may call MPI reach.
void MpiWire::post(const Note& note, Pattern pattern, std::size_t bytes) {
  note_ = note;
  pattern_ = pattern;
  bytes_ = bytes;
  started_ = false;
}

bool MpiWire::poll() {
  if (!started_) start_round();
  int done = 0;
  check_mpi(
      MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE),
      "MPI_Testall");
  // With the release in start_round, a round also orders accesses to a node's shared copy.
  std::atomic_thread_fence(std::memory_order_acquire);
  return done != 0;
}

void MpiWire::start_round() {
  started_ = true;
  std::atomic_thread_fence(std::memory_order_release);
  std::memcpy(outgoing(Pattern::broadcast, self_), &note_, sizeof(Note));
  for (int distance = 1; distance < size_; ++distance) {
    const int from = (self_ + size_ - distance) % size_;
    const int to = (self_ + distance) % size_;
    // Room for the longest message, so that a peer with another count is reported, not cut off.
    check_mpi(MPI_Irecv(&incoming_[offset_of(from)], static_cast<int>(kHeader + capacity_),
                        MPI_BYTE, from, 0, comm_, &requests_[from]),
              "MPI_Irecv");
    if (pattern_ == Pattern::scatter) std::memcpy(outgoing(pattern_, to), &note_, sizeof(Note));
    check_mpi(MPI_Isend(outgoing(pattern_, to), static_cast<int>(kHeader + bytes_), MPI_BYTE, to, 0,
                        comm_, &requests_[size_ + to]),
              "MPI_Isend");
  }
}

bool MpiWire::allows(Poller poller) const { return any_thread_ || poller == Poller::caller; }

const Note& MpiWire::note_from(int peer) const {
  return peer == self_ ? note_ : *reinterpret_cast<const Note*>(&incoming_[offset_of(peer)]);
}

const std::byte* MpiWire::inbox(Pattern /*pattern*/, int peer) const {
  return &incoming_[offset_of(peer) + kHeader];
}

std::vector<int> MpiWire::absent() {
  std::vector<int> members;
  for (int peer = 0; peer < size_; ++peer) {
    if (!test(requests_[peer]) || !test(requests_[size_ + peer])) members.push_back(peer);
  }
  return members;
}

void MpiWire::close() noexcept {
  for (int index = 0; index < std::ssize(requests_); ++index) {
    if (requests_[index] == MPI_REQUEST_NULL) continue;
    // Open MPI cannot cancel a send.
    if (index < size_) MPI_Cancel(&requests_[index]);
    MPI_Request_free(&requests_[index]);
  }
}

std::size_t MpiWire::offset_of(int member) const { return member * (kHeader + capacity_); }

std::byte* MpiWire::outgoing(Pattern pattern, int peer) {
  return &outgoing_[offset_of(pattern == Pattern::scatter ? peer : self_)];
}

}  // namespace meshard::detail
