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

  StagingRing(MPI_Comm comm, const Members& members, const SliceLeaders& slice_leaders,
              std::size_t chunk_bytes)
      // A spare row, for widening a term.
      : rows_(std::max(slice_leaders.most_led, members.nodes.size() + 1)),
        row_bytes_(round_down(
            std::clamp(kArea / rows_, kCacheLine, std::min(chunk_bytes, kLongestMessage)),
            kCacheLine)),
        // Each of a rank's senders may be that far ahead.
        steps_unasked_(std::max(kMostUnasked / area_bytes(), kSlots)) {
    while (slots_.size() < kSlots) {
      slots_.push_back(
          {MessageBatch(comm, members, 2 * rows_), MessageBatch(comm, members, 2 * rows_)});
    }
  }

  /// What a call needs: at most 42 MiB, unless a rank carries more than 32768 slices.
  [[nodiscard]] std::size_t bytes() const { return kSlots * 3 * area_bytes(); }

  void lay_on(std::byte* memory) {
    for (Slot& slot : slots_) {
      slot.outgoing = memory;
      slot.incoming = memory + area_bytes();
      slot.results = memory + (2 * area_bytes());
      memory += 3 * area_bytes();
    }
  }

  /// Each of a tray's three areas holds this many rows, each of which is one message.
  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::size_t row_bytes() const { return row_bytes_; }

  Slot& slot_of(std::size_t step) { return slots_[step % kSlots]; }

  /// Whether a block's messages count as sent only when their receivers have asked for them.
  [[nodiscard]] bool waits_for_receivers(std::size_t step) const {
    return (step + 1) % steps_unasked_ == 0;
  }

  void close() noexcept {
    for (Slot& slot : slots_) {
      slot.inward.close();
      slot.outward.close();
    }
  }

 private:
  static constexpr std::size_t kArea = std::size_t{2} << 20;

  [[nodiscard]] std::size_t area_bytes() const { return rows_ * row_bytes_; }

  std::size_t rows_;
  std::size_t row_bytes_;
  std::size_t steps_unasked_;
  std::deque<Slot> slots_;
};

}  // namespace meshard::detail
