#include "comm/transports/shm/shm_peer_channel.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/transports/shm/arena_map.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kMostCells = 32;

std::size_t cell_count_of(std::size_t node_size) {
  return std::min(ShmPeerChannel::kLines * (node_size - 1), kMostCells);
}

}  // namespace

struct ShmPeerChannel::End {
  alignas(kApart) std::uint64_t taken;
  /// The `inside` of a message in a cell holds the cell's offset among the sender's cells.
  std::array<FlagLine, kLines> lines;
};

void ShmPeerChannel::open() {
  if (is_open_) return;
  populate(reinterpret_cast<std::byte*>(&own_), sizeof(End));
  // The peer may not have opened its end yet. Polling a missing page would allocate it, with SIGBUS
  // if that fails.
  populate(reinterpret_cast<std::byte*>(&other_), sizeof(End));
  is_open_ = true;
}

bool ShmPeerChannel::has_room_for(std::size_t bytes) const {
  return posted_ - known_taken_ < kLines &&
         (bytes <= FlagLine::kMostBytes ||
          (bytes <= rings_.cell_bytes_ && !rings_.free_cells_.empty()));
}

std::span<std::byte> ShmPeerChannel::outbox(std::size_t most_bytes) {
  if (posted_ - known_taken_ == kLines) free_taken();
  if (posted_ - known_taken_ == kLines) return {};
  const std::size_t index = (posted_ + 1) % kLines;
  FlagLine& line = own_.lines[index];
  if (std::byte* room = line.room_for(most_bytes)) return {room, most_bytes};
  cells_[index] = rings_.take_cell();
  // Other peers may leave their messages untaken until this one has arrived, so it cannot wait for
  // their cells.
  if (cells_[index] == nullptr)
    return posted_ == known_taken_ ? line.beside : std::span<std::byte>();
  const std::ptrdiff_t offset = cells_[index] - rings_.cells_;
  std::memcpy(line.inside.data(), &offset, sizeof(offset));
  return {cells_[index], std::min(most_bytes, rings_.cell_bytes_)};
}

void ShmPeerChannel::post(const MessageHeader& header) {
  ++posted_;
  publish(header, own_.lines[posted_ % kLines].header, posted_);
  own_.lines[(posted_ + 1) % kLines].claim();
  // Read the peer's count now, while the message is on its way, so that the next send need not.
  if (posted_ - known_taken_ == kLines) free_taken();
}

bool ShmPeerChannel::flushed(bool taken) {
  if (taken) free_taken();
  return !taken || known_taken_ == posted_;
}

const MessageHeader* ShmPeerChannel::peek() { return peek(0, FlagLine::kMostBytes); }

const MessageHeader* ShmPeerChannel::peek(int spins, std::size_t expected_bytes) {
  FlagLine& line = other_.lines[(taken_ + 1) % kLines];
  const bool lies_beside = line.room_for(expected_bytes) == line.beside.data();
  for (; spins >= 0; --spins) {
    if (lies_beside) prefetch(line.beside.data(), expected_bytes);
    if (is_published(line.header, taken_ + 1)) return &line.header;
  }
  return nullptr;
}

const std::byte* ShmPeerChannel::inbox() const {
  FlagLine& line = other_.lines[(taken_ + 1) % kLines];
  if (const std::byte* room = line.room_for(line.header.bytes)) return room;
  std::ptrdiff_t offset = 0;
  std::memcpy(&offset, line.inside.data(), sizeof(offset));
  return other_cells_ + offset;
}

void ShmPeerChannel::take() {
  // Release orders this rank's reads of the cell, and of a buffer that the message exposed, before
  // the sender's reuse of them.
  std::atomic_ref(own_.taken).store(++taken_, std::memory_order_release);
}

void ShmPeerChannel::free_taken() {
  if (known_taken_ == posted_) return;
  // Acquire pairs with the release in take.
  const std::uint64_t taken = std::atomic_ref(other_.taken).load(std::memory_order_acquire);
  while (known_taken_ < taken) {
    std::byte*& cell = cells_[++known_taken_ % kLines];
    if (cell != nullptr) rings_.free_cells_.push_back(std::exchange(cell, nullptr));
  }
}

std::size_t PeerRings::cell_bytes_of(std::size_t chunk_bytes, std::size_t node_size) {
  return std::max(
      round_down(ShmPeerChannel::kLines * chunk_bytes / cell_count_of(node_size), kApart),
      sizeof(FlagLine));
}

std::size_t PeerRings::part_bytes(std::size_t chunk_bytes, std::size_t node_size) {
  return (node_size * sizeof(ShmPeerChannel::End)) +
         (cell_count_of(node_size) * cell_bytes_of(chunk_bytes, node_size));
}

PeerRings::PeerRings(std::byte* block, const NodeLayout& layout, int self, std::size_t chunk_bytes)
    : cell_bytes_(cell_bytes_of(chunk_bytes, layout.members)),
      cell_count_(cell_count_of(layout.members)) {
  const auto ends_of = [&](std::size_t member) {
    return reinterpret_cast<ShmPeerChannel::End*>(block + layout.rings(member));
  };
  const auto cells_of = [&](std::size_t member) {
    return reinterpret_cast<std::byte*>(ends_of(member) + layout.members);
  };
  cells_ = cells_of(self);  // NOLINT(cppcoreguidelines-prefer-member-initializer)
  free_cells_.reserve(cell_count_);
  for (std::size_t peer = 0; peer < layout.members; ++peer)
    channels_.emplace_back(*this, ends_of(self)[peer], ends_of(peer)[self], cells_of(peer));
}

std::byte* PeerRings::take_cell() {
  if (free_cells_.empty() && cells_with_pages_ < cell_count_) {
    std::byte* const cell = cells_ + (cells_with_pages_ * cell_bytes_);
    populate(cell, cell_bytes_);
    ++cells_with_pages_;
    return cell;
  }
  if (free_cells_.empty()) {
    for (ShmPeerChannel& channel : channels_) channel.free_taken();
  }
  if (free_cells_.empty()) return nullptr;
  std::byte* const cell = free_cells_.back();
  free_cells_.pop_back();
  return cell;
}

}  // namespace meshard::detail
