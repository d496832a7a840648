#pragma once

#include <algorithm>
#include <deque>

#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/scratch_pool.hpp"
#include "comm/algorithms/slice_leaders.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The memory and the messages of the blocks that a call has on the network at one time.
class StagingRing {
 public:
  /// Blocks between the one that is being sent and the one that is awaited.
  static constexpr std::size_t kLag = 3;

  /// Room for two such stretches, one behind the other.
  static constexpr std::size_t kSlots = (2 * kLag) + 1;

  struct Slot {
    MessageBatch inward;
    MessageBatch outward;
    std::byte* outgoing = nullptr;
    std::byte* incoming = nullptr;
    std::byte* results = nullptr;
  };

  /// The sizes of a slot's three areas.
  struct Geometry {
    Geometry(const Members& members, const SliceLeaders& slice_leaders, std::size_t chunk_bytes)
        // One spare row, for widening a term.
        : rows(std::max(slice_leaders.most_led, members.nodes.size() + 1)),
          row_bytes(round_down(
              std::clamp(kArea / rows, kCacheLine, std::min(chunk_bytes, kLongestMessage)),
              kCacheLine)) {}

    /// What a call needs: at most 42 MiB, unless a rank leads more than 32768 slices.
    [[nodiscard]] std::size_t bytes() const { return kSlots * 3 * rows * row_bytes; }

    std::size_t rows;
    std::size_t row_bytes;
  };

  StagingRing(const GroupChannel& channel, const Geometry& geometry)
      : geometry_(geometry),
        // Each of a rank's senders may be that far ahead.
        steps_unasked_(std::max(kMostUnasked / area_bytes(), kSlots)) {
    while (slots_.size() < kSlots)
      slots_.push_back({MessageBatch(channel, 2 * rows()), MessageBatch(channel, 2 * rows())});
  }

  [[nodiscard]] std::size_t bytes() const { return geometry_.bytes(); }

  void lay_on(std::byte* memory) {
    for (Slot& slot : slots_) {
      slot.outgoing = memory;
      slot.incoming = memory + area_bytes();
      slot.results = memory + (2 * area_bytes());
      memory += 3 * area_bytes();
    }
  }

  /// Each of a tray's three areas holds this many rows, each of which is one message.
  [[nodiscard]] std::size_t rows() const { return geometry_.rows; }
  [[nodiscard]] std::size_t row_bytes() const { return geometry_.row_bytes; }

  Slot& slot_of(std::size_t step) { return slots_[step % kSlots]; }

  /// Whether a block's messages count as sent only when their receivers have asked for them.
  [[nodiscard]] bool waits_for_receivers(std::size_t step) const {
    return (step + 1) % steps_unasked_ == 0;
  }

  void abandon(const std::shared_ptr<const void>& memory) noexcept {
    for (Slot& slot : slots_) {
      slot.inward.abandon(memory);
      slot.outward.abandon(memory);
    }
  }

 private:
  static constexpr std::size_t kArea = std::size_t{2} << 20;

  [[nodiscard]] std::size_t area_bytes() const { return geometry_.rows * geometry_.row_bytes; }

  Geometry geometry_;
  std::size_t steps_unasked_;
  std::deque<Slot> slots_;
};

}  // namespace meshard::detail
