#include "comm/transports/shm/shm_node_channel.hpp"

#include <algorithm>

#include "comm/transports/shm/arena_map.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

std::size_t slot_bytes(std::size_t chunk_bytes, std::size_t node_size) {
  return std::max(round_down(chunk_bytes, kApart), node_size * 2 * kCacheLine);
}

}  // namespace

struct ShmNodeChannel::Head {
  alignas(kApart) std::uint16_t given_up;
  std::array<FlagLine, std::size_t{2} * kSlots> lines;
  /// Why the member gave up, as a C string. It never changes once `given_up` is set. The flag can
  /// overtake any notice that goes through MPI, so the cause has to come with it.
  std::array<char, 6 * kApart> cause;
};

std::size_t ShmNodeChannel::part_bytes(std::size_t chunk_bytes, std::size_t node_size) {
  return sizeof(Head) + (kSlots * slot_bytes(chunk_bytes, node_size));
}

std::size_t ShmNodeChannel::head_bytes() { return sizeof(Head); }

ShmNodeChannel::ShmNodeChannel(std::vector<std::byte*> parts, const Members& members,
                               std::size_t chunk_bytes)
    : parts_(std::move(parts)),
      members_(members),
      self_(members.local_index),
      slot_bytes_(slot_bytes(chunk_bytes, parts_.size())),
      piece_bytes_(round_down(slot_bytes_ / (parts_.size() - 1), kCacheLine)) {}

std::size_t ShmNodeChannel::capacity(Pattern pattern) const {
  return pattern == Pattern::scatter ? piece_bytes_ : slot_bytes_;
}

std::byte* ShmNodeChannel::outbox(Pattern pattern, int peer, std::size_t bytes) {
  std::byte* const room = message(pattern, self_, peer, round_ + 1, bytes);
  if (std::byte* const slots = parts_[self_] + sizeof(Head); !has_used_slots_ && room >= slots) {
    populate(slots, kSlots * slot_bytes_);
    has_used_slots_ = true;
  }
  return room;
}

void ShmNodeChannel::post(const MessageHeader& header, Pattern /*pattern*/) {
  ++round_;
  line(self_, round_).publish(header, round_);
  line(self_, round_ + 1).claim();
}

const MessageHeader* ShmNodeChannel::header_from(int peer, std::uint64_t round) {
  const MessageHeader* header = line(peer, round).header_of(round);
  if (header != nullptr || !has_given_up(peer)) return header;
  // The peer may have posted between the two loads, just before it gave up.
  header = line(peer, round).header_of(round);
  if (header == nullptr) report_given_up(peer);
  return header;
}

const std::byte* ShmNodeChannel::inbox(Pattern pattern, int peer) const {
  return message(pattern, peer, self_, round_, line(peer, round_).header.bytes);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void ShmNodeChannel::give_up(const Error& cause) noexcept {
  if (has_given_up(self_)) return;
  auto& text = head(self_).cause;
  if (blamed_peer_) {
    text = head(*blamed_peer_).cause;
  } else {
    fmt::format_to_n(text.data(), text.size() - 1, "rank {} has left the group: {}",
                     members_.rank_of_local(self_), first_line(cause.what()));
  }
  FlagLine::Flag(head(self_).given_up).store(1, std::memory_order_release);
  // The flag must become visible before any later write to a buffer that peers read in place. Pairs
  // with the fence in check_peer.
  std::atomic_thread_fence(std::memory_order_release);
}

void ShmNodeChannel::check_peer(int peer) const {
  // If a zero-copy read saw a write that the peer made after give_up, this fence makes the peer's
  // flag visible too.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (has_given_up(peer)) report_given_up(peer);
}

ShmNodeChannel::Head& ShmNodeChannel::head(int peer) const {
  return *reinterpret_cast<Head*>(parts_[peer]);
}

FlagLine& ShmNodeChannel::line(int peer, std::uint64_t round) const {
  auto& lines = head(peer).lines;
  return lines[round % lines.size()];
}

std::byte* ShmNodeChannel::message(Pattern pattern, int from, int to, std::uint64_t round,
                                   std::size_t bytes) const {
  const bool scatters = pattern == Pattern::scatter;
  const std::size_t index = scatters ? to - (to > from ? 1 : 0) : 0;
  const std::size_t pitch = bytes < kCacheLine ? round_up(bytes, 8) : round_up(bytes, kCacheLine);
  if (std::byte* room = line(from, round).room_for(pitch * (scatters ? parts_.size() - 1 : 1))) {
    return room + (index * pitch);
  }
  return parts_[from] + sizeof(Head) + (round % kSlots * slot_bytes_) + (index * pitch);
}

bool ShmNodeChannel::has_given_up(int peer) const {
  // Acquire, so that whatever the peer posted before it gave up is visible afterwards.
  return FlagLine::Flag(head(peer).given_up).load(std::memory_order_acquire) != 0;
}

void ShmNodeChannel::report_given_up(int peer) const {
  blamed_peer_ = peer;
  fail(ErrorCode::peer_failed, "{}", head(peer).cause.data());
}

}  // namespace meshard::detail
