#include "comm/shm/shm_pipe.hpp"

#include <algorithm>

namespace meshard::detail {

struct ShmPipe::End {
  using Counter = std::atomic_ref<std::uint64_t>;
  static_assert(Counter::is_always_lock_free);

  alignas(kApart) std::uint64_t taken;
  std::array<Line, kCells> lines;
};

std::size_t ShmPipe::end_bytes(std::size_t chunk_bytes, std::size_t neighbours) {
  return sizeof(End) +
         (kCells * std::max(round_down(chunk_bytes / (neighbours - 1), kApart), kApart));
}

ShmPipe::ShmPipe(std::byte* own_end, std::byte* other_end, std::size_t end_bytes)
    : own_(*reinterpret_cast<End*>(own_end)),
      other_(*reinterpret_cast<End*>(other_end)),
      cell_bytes_((end_bytes - sizeof(End)) / kCells) {}

std::byte* ShmPipe::outbox(std::size_t bytes) {
  if (posted_ - known_taken_ == kCells) look_at_the_receiver();
  return posted_ - known_taken_ == kCells ? nullptr : message(own_, posted_ + 1, bytes);
}

void ShmPipe::post(const Note& note) {
  ++posted_;
  own_.lines[posted_ % kCells].publish(note, posted_);
  // Now, while the message is on its way, rather than before the next one.
  if (posted_ - known_taken_ == kCells) look_at_the_receiver();
}

bool ShmPipe::flushed(bool taken) {
  if (taken) look_at_the_receiver();
  return !taken || known_taken_ == posted_;
}

const Note* ShmPipe::peek() { return other_.lines[(taken_ + 1) % kCells].note_of(taken_ + 1); }

const std::byte* ShmPipe::inbox() const {
  return message(other_, taken_ + 1, other_.lines[(taken_ + 1) % kCells].note.bytes);
}

void ShmPipe::take() {
  // Release ends the reads of the cell, and of what it lent.
  End::Counter(own_.taken).store(++taken_, std::memory_order_release);
}

std::byte* ShmPipe::message(End& end, std::uint64_t turn, std::size_t bytes) const {
  if (std::byte* room = end.lines[turn % kCells].room_for(bytes)) return room;
  return reinterpret_cast<std::byte*>(&end + 1) + (turn % kCells * cell_bytes_);
}

void ShmPipe::look_at_the_receiver() {
  // Acquire pairs with the release in take.
  known_taken_ = End::Counter(other_.taken).load(std::memory_order_acquire);
}

}  // namespace meshard::detail
