#include "comm/transports/shm/shm_peer_channel.hpp"
#include "comm/transports/shm/arena_map.hpp"

#include <algorithm>

namespace meshard::detail {

struct ShmPeerChannel::End {
  using Counter = std::atomic_ref<std::uint64_t>;
  static_assert(Counter::is_always_lock_free);

  alignas(kApart) std::uint64_t taken;
  std::array<FlagLine, kCells> lines;
};

std::size_t ShmPeerChannel::end_bytes(std::size_t chunk_bytes, std::size_t neighbours) {
  return sizeof(End) +
         (kCells * std::max(round_down(chunk_bytes / (neighbours - 1), kApart), kApart));
}

ShmPeerChannel::ShmPeerChannel(std::byte* own_end, std::byte* other_end, std::size_t end_bytes)
    : own_(*reinterpret_cast<End*>(own_end)),
      other_(*reinterpret_cast<End*>(other_end)),
      cell_bytes_((end_bytes - sizeof(End)) / kCells) {}

void ShmPeerChannel::open() {
  if (is_open_) return;
  populate(reinterpret_cast<std::byte*>(&own_), sizeof(End) + (kCells * cell_bytes_));
  // The peer may not have come yet, and polling a missing page would have to create it.
  populate(reinterpret_cast<std::byte*>(&other_), sizeof(End));
  is_open_ = true;
}

std::byte* ShmPeerChannel::outbox(std::size_t bytes) {
  if (posted_ - known_taken_ == kCells) look_at_the_receiver();
  return posted_ - known_taken_ == kCells ? nullptr : message(own_, posted_ + 1, bytes);
}

void ShmPeerChannel::post(const MessageHeader& header) {
  ++posted_;
  own_.lines[posted_ % kCells].publish(header, posted_);
  // Now, while the message is on its way, rather than before the next one.
  if (posted_ - known_taken_ == kCells) look_at_the_receiver();
}

bool ShmPeerChannel::flushed(bool taken) {
  if (taken) look_at_the_receiver();
  return !taken || known_taken_ == posted_;
}

const MessageHeader* ShmPeerChannel::peek() {
  return other_.lines[(taken_ + 1) % kCells].header_of(taken_ + 1);
}

const std::byte* ShmPeerChannel::inbox() const {
  return message(other_, taken_ + 1, other_.lines[(taken_ + 1) % kCells].header.bytes);
}

void ShmPeerChannel::take() {
  // Release ends the reads of the cell, and of what it lent.
  End::Counter(own_.taken).store(++taken_, std::memory_order_release);
}

std::byte* ShmPeerChannel::message(End& end, std::uint64_t turn, std::size_t bytes) const {
  if (std::byte* room = end.lines[turn % kCells].room_for(bytes)) return room;
  return reinterpret_cast<std::byte*>(&end + 1) + (turn % kCells * cell_bytes_);
}

void ShmPeerChannel::look_at_the_receiver() {
  // Acquire pairs with the release in take.
  known_taken_ = End::Counter(other_.taken).load(std::memory_order_acquire);
}

}  // namespace meshard::detail
