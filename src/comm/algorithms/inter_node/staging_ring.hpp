#pragma once

#include <algorithm>
#include <deque>

#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/scratch_pool.hpp"
#include "comm/algorithms/slice_leaders.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The staging memory and the MPI requests of the steps that a call has in flight. Step n uses slot
/// n % kSlots. The memory comes from the ScratchPool for each call. One thread at a time may use
/// it.
class StagingRing {
 public:
  /// How many steps after sending a step's messages the pipeline waits for them.
  static constexpr std::size_t kLag = 3;

  /// Enough for the inward messages of kLag steps, the outward messages of kLag more, and the step
  /// that is being filled.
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
        // The extra row is for widening a node's partial sum.
        : rows(std::max(slice_leaders.most_led, members.nodes.size() + 1)),
          row_bytes(round_down(
              std::clamp(kAreaBytes / rows, kCacheLine, std::min(chunk_bytes, kLongestMessage)),
              kCacheLine)) {}

    /// What a call needs: at most 42 MiB, unless a rank leads more than 32768 slices.
    [[nodiscard]] std::size_t bytes() const { return kSlots * 3 * rows * row_bytes; }

    std::size_t rows;
    std::size_t row_bytes;
  };

  StagingRing(const GroupChannel& channel, const Geometry& geometry)
      : geometry_(geometry),
        // A receiver may have to buffer this many steps of unexpected messages.
        synchronous_interval_(std::max(kMostUnexpectedBytes / area_bytes(), kSlots)) {
    while (slots_.size() < kSlots)
      slots_.push_back({MessageBatch(channel, 2 * rows()), MessageBatch(channel, 2 * rows())});
  }

  [[nodiscard]] std::size_t bytes() const { return geometry_.bytes(); }

  void set_memory(std::byte* memory) {
    for (Slot& slot : slots_) {
      slot.outgoing = memory;
      slot.incoming = memory + area_bytes();
      slot.results = memory + (2 * area_bytes());
      memory += 3 * area_bytes();
    }
  }

  /// Each of a slot's three areas holds this many rows. A row is one message.
  [[nodiscard]] std::size_t rows() const { return geometry_.rows; }
  [[nodiscard]] std::size_t row_bytes() const { return geometry_.row_bytes; }

  Slot& slot_of(std::size_t step) { return slots_[step % kSlots]; }

  /// Whether this step's sends are synchronous. Such a step now and then keeps a sender from
  /// running far ahead, which would fill the receiver's queue of unexpected messages.
  [[nodiscard]] bool waits_for_receivers(std::size_t step) const {
    return (step + 1) % synchronous_interval_ == 0;
  }

  void abandon(const std::shared_ptr<const void>& memory) noexcept {
    for (Slot& slot : slots_) {
      slot.inward.abandon(memory);
      slot.outward.abandon(memory);
    }
  }

 private:
  static constexpr std::size_t kAreaBytes = std::size_t{2} << 20;

  [[nodiscard]] std::size_t area_bytes() const { return geometry_.rows * geometry_.row_bytes; }

  Geometry geometry_;
  std::size_t synchronous_interval_;
  std::deque<Slot> slots_;
};

}  // namespace meshard::detail
