#include "comm/transports/shm/shm_peer_channel.hpp"

#include <algorithm>

#include "comm/transports/shm/arena_map.hpp"

namespace meshard::detail {

struct ShmPeerChannel::End {
  using Counter = std::atomic_ref<std::uint64_t>;
  static_assert(Counter::is_always_lock_free);

  alignas(kApart) std::uint64_t taken;
  std::array<FlagLine, kCells> lines;
};

std::size_t ShmPeerChannel::end_bytes(std::size_t chunk_bytes, std::size_t node_size) {
  return sizeof(End) +
         (kCells * std::max(round_down(chunk_bytes / (node_size - 1), kApart), kApart));
}

ShmPeerChannel::ShmPeerChannel(std::byte* own_end, std::byte* other_end, std::size_t end_bytes)
    : own_(*reinterpret_cast<End*>(own_end)),
      other_(*reinterpret_cast<End*>(other_end)),
      cell_bytes_((end_bytes - sizeof(End)) / kCells) {}

void ShmPeerChannel::open() {
  if (is_open_) return;
  populate(reinterpret_cast<std::byte*>(&own_), sizeof(End) + (kCells * cell_bytes_));
  // The peer may not have opened its end yet. Polling a missing page would allocate it, with SIGBUS
  // if that fails.
  populate(reinterpret_cast<std::byte*>(&other_), sizeof(End));
  is_open_ = true;
}

std::byte* ShmPeerChannel::outbox(std::size_t bytes) {
  if (posted_ - known_taken_ == kCells) refresh_known_taken();
  return posted_ - known_taken_ == kCells ? nullptr : message(own_, posted_ + 1, bytes);
}

void ShmPeerChannel::post(const MessageHeader& header) {
  ++posted_;
  own_.lines[posted_ % kCells].publish(header, posted_);
  // Read the peer's count now, while the message is on its way, so that the next send need not.
  if (posted_ - known_taken_ == kCells) refresh_known_taken();
}

bool ShmPeerChannel::flushed(bool taken) {
  if (taken) refresh_known_taken();
  return !taken || known_taken_ == posted_;
}

const MessageHeader* ShmPeerChannel::peek() {
  return other_.lines[(taken_ + 1) % kCells].header_of(taken_ + 1);
}

const std::byte* ShmPeerChannel::inbox() const {
  return message(other_, taken_ + 1, other_.lines[(taken_ + 1) % kCells].header.bytes);
}

void ShmPeerChannel::take() {
  // Release orders this rank's reads of the cell, and of a buffer that the message exposed, before
  // the sender's reuse of them.
  End::Counter(own_.taken).store(++taken_, std::memory_order_release);
}

std::byte* ShmPeerChannel::message(End& end, std::uint64_t turn, std::size_t bytes) const {
  if (std::byte* room = end.lines[turn % kCells].room_for(bytes)) return room;
  return reinterpret_cast<std::byte*>(&end + 1) + (turn % kCells * cell_bytes_);
}

void ShmPeerChannel::refresh_known_taken() {
  // Acquire pairs with the release in take.
  known_taken_ = End::Counter(other_.taken).load(std::memory_order_acquire);
}

}  // namespace meshard::detail
