#include "comm/transports/network/mpi_node_channel.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "comm/bootstrap/mpi_calls.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kHeader = round_up(sizeof(MessageHeader), kCacheLine);

// A rank's messages of one round add up to at most this many chunks, which bounds its memory. On a
// very large node, kShortestMessage overrides that bound.
constexpr std::size_t kChunksPerRound = 8;
constexpr std::size_t kShortestMessage = 256;

std::size_t message_capacity(std::size_t chunk_bytes, std::size_t size) {
  const std::size_t per_peer = std::min(kChunksPerRound * chunk_bytes / size, chunk_bytes);
  return round_down(std::max(per_peer, kShortestMessage), kCacheLine);
}

}  // namespace

MpiNodeChannel::MpiNodeChannel(const GroupChannel& channel, const Members& members,
                               std::size_t chunk_bytes)
    : channel_(channel),
      node_members_(members.local_members()),
      self_(members.local_index),
      size_(static_cast<int>(node_members_.size())),
      capacity_(message_capacity(chunk_bytes, size_)),
      outgoing_(make_shared_bytes(offset_of(size_))),
      incoming_(make_shared_bytes(offset_of(size_))),
      requests_(2 * static_cast<std::size_t>(size_), MPI_REQUEST_NULL) {}

std::byte* MpiNodeChannel::outbox(Pattern pattern, int peer, std::size_t /*bytes*/) {
  return outgoing(pattern, peer) + kHeader;
}

void MpiNodeChannel::post(const MessageHeader& header, Pattern pattern) {
  // With the acquire fence in header_from, a round also orders accesses to a buffer that the node's
  // ranks share.
  std::atomic_thread_fence(std::memory_order_release);
  std::memcpy(outgoing(Pattern::broadcast, self_), &header, sizeof(MessageHeader));
  for (int distance = 1; distance < size_; ++distance) {
    const int from = (self_ + size_ - distance) % size_;
    const int to = (self_ + distance) % size_;
    // Receive up to the capacity, so that a peer with another count causes a mismatch error and not
    // MPI_ERR_TRUNCATE.
    channel_.receive(Traffic::round, &incoming_.get()[offset_of(from)], kHeader + capacity_,
                     node_members_[from], requests_[from]);
    if (pattern == Pattern::scatter)
      std::memcpy(outgoing(pattern, to), &header, sizeof(MessageHeader));
    channel_.send(Traffic::round, outgoing(pattern, to), kHeader + header.bytes, node_members_[to],
                  requests_[size_ + to]);
  }
}

const MessageHeader* MpiNodeChannel::header_from(int peer, std::uint64_t /*round*/) {
  if (!test(requests_[peer]) || !test(requests_[size_ + peer])) return nullptr;
  std::atomic_thread_fence(std::memory_order_acquire);
  return reinterpret_cast<const MessageHeader*>(&incoming_.get()[offset_of(peer)]);
}

const std::byte* MpiNodeChannel::inbox(Pattern /*pattern*/, int peer) const {
  return &incoming_.get()[offset_of(peer) + kHeader];
}

MpiNodeChannel::~MpiNodeChannel() {
  for (int index = 0; index < std::ssize(requests_); ++index) {
    const bool receives = index < size_;
    channel_.endpoint().abandon(requests_[index], receives, receives ? incoming_ : outgoing_);
  }
}

std::size_t MpiNodeChannel::offset_of(int peer) const { return peer * (kHeader + capacity_); }

std::byte* MpiNodeChannel::outgoing(Pattern pattern, int peer) {
  return &outgoing_.get()[offset_of(pattern == Pattern::scatter ? peer : self_)];
}

}  // namespace meshard::detail
