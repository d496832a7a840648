#include "comm/shm/shm_wire.hpp"

#include <algorithm>
#include <atomic>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

// Atomics in memory that processes share must not hide a lock.
using Flag = std::atomic_ref<std::uint64_t>;
static_assert(Flag::is_always_lock_free);

// The first line of a part holds the given-up flag. Two lines, because CPUs fetch them in pairs.
constexpr std::size_t kPrelude = 2 * kCacheLine;

std::size_t slot_bytes(std::size_t chunk_bytes, int size) {
  return std::max(round_down(chunk_bytes, kCacheLine), size * kCacheLine);
}

Flag given_up_flag(std::byte* part) { return Flag(*reinterpret_cast<std::uint64_t*>(part)); }

}  // namespace

struct alignas(kCacheLine) ShmWire::Header {
  std::uint64_t round;
  Note note;
};

std::size_t ShmWire::part_bytes(std::size_t chunk_bytes, int size) {
  static_assert(sizeof(Header) == kCacheLine);
  return kPrelude + (2 * (sizeof(Header) + slot_bytes(chunk_bytes, size)));
}

ShmWire::ShmWire(const Window& window, const Members& members, std::size_t chunk_bytes)
    : members_(members),
      slot_bytes_(slot_bytes(chunk_bytes, members.size())),
      piece_bytes_(round_down(slot_bytes_ / (members.size() - 1), kCacheLine)) {
  for (const int place : members.neighbour_places) parts_.push_back(window.parts[place]);
}

std::size_t ShmWire::capacity(Pattern pattern) const {
  return pattern == Pattern::scatter ? piece_bytes_ : slot_bytes_;
}

std::byte* ShmWire::outbox(Pattern pattern, int peer) {
  return message(pattern, members_.self, peer, round_ + 1);
}

void ShmWire::post(const Note& note, Pattern /*pattern*/, std::size_t /*bytes*/) {
  Header& own = header(members_.self, ++round_);
  own.note = note;
  // Release publishes the note and the data, and also ends this rank's reads of the last round.
  Flag(own.round).store(round_, std::memory_order_release);
  first_unseen_ = 0;
}

bool ShmWire::poll() {
  for (; first_unseen_ < members_.size(); ++first_unseen_) {
    if (has_posted(first_unseen_)) continue;
    if (!has_given_up(first_unseen_)) return false;
    // It may have posted between the two loads.
    if (!has_posted(first_unseen_)) report_given_up(first_unseen_);
  }
  return true;
}

const Note& ShmWire::note_from(int peer) const { return header(peer, round_).note; }

const std::byte* ShmWire::inbox(Pattern pattern, int peer) const {
  return message(pattern, peer, members_.self, round_);
}

std::vector<int> ShmWire::absent() {
  std::vector<int> members;
  for (int member = 0; member < members_.size(); ++member) {
    if (!has_posted(member)) members.push_back(member);
  }
  return members;
}

void ShmWire::give_up() noexcept {
  given_up_flag(parts_[members_.self]).store(1, std::memory_order_release);
  // The flag must show before any later write to lent memory does. Pairs with check_peers.
  std::atomic_thread_fence(std::memory_order_release);
}

void ShmWire::check_peers() const {
  // If a read of lent memory saw a write from after give_up, this makes the flag visible too.
  std::atomic_thread_fence(std::memory_order_acquire);
  for (int member = 0; member < members_.size(); ++member) {
    if (has_given_up(member)) report_given_up(member);
  }
}

ShmWire::Header& ShmWire::header(int member, std::uint64_t round) const {
  std::byte* slot = parts_[member] + kPrelude + (round % 2 * (sizeof(Header) + slot_bytes_));
  return *reinterpret_cast<Header*>(slot);
}

std::byte* ShmWire::message(Pattern pattern, int from, int to, std::uint64_t round) const {
  auto* data = reinterpret_cast<std::byte*>(&header(from, round) + 1);
  if (pattern == Pattern::broadcast) return data;
  return data + ((to < from ? to : to - 1) * piece_bytes_);
}

bool ShmWire::has_posted(int member) const {
  // Acquire pairs with the release in post.
  return Flag(header(member, round_).round).load(std::memory_order_acquire) == round_;
}

bool ShmWire::has_given_up(int member) const {
  // Acquire, so that a post from before the flag is seen after it.
  return given_up_flag(parts_[member]).load(std::memory_order_acquire) != 0;
}

void ShmWire::report_given_up(int member) const {
  fail(ErrorCode::peer_failed, "rank {} has left the group after an error of its own",
       members_.ranks[member]);
}

}  // namespace meshard::detail
