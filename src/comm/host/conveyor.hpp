#pragma once

#include <algorithm>
#include <deque>

#include "comm/host/messages.hpp"
#include "comm/host/scratch_pool.hpp"
#include "comm/routes.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The memory and the messages of the blocks that a call has on the network at one time.
class Conveyor {
 public:
  /// Blocks between the one that is being sent and the one that is awaited.
  static constexpr std::size_t kLag = 3;

  /// Room for two such stretches, one behind the other.
  static constexpr std::size_t kTrays = (2 * kLag) + 1;

  struct Tray {
    Messages inward;
    Messages outward;
    std::byte* outgoing = nullptr;
    std::byte* incoming = nullptr;
    std::byte* results = nullptr;
  };

  Conveyor(MPI_Comm comm, const Members& members, const Routes& routes, std::size_t chunk_bytes)
      // A spare row, for widening a term.
      : rows_(std::max(routes.most_carried, members.nodes.size() + 1)),
        row_bytes_(round_down(
            std::clamp(kArea / rows_, kCacheLine, std::min(chunk_bytes, kLongestMessage)),
            kCacheLine)),
        // Each of a rank's senders may be that far ahead.
        blocks_unasked_(std::max(kMostUnasked / area_bytes(), kTrays)) {
    while (trays_.size() < kTrays) {
      trays_.push_back({Messages(comm, members, 2 * rows_), Messages(comm, members, 2 * rows_)});
    }
  }

  /// What a call needs: at most 42 MiB, unless a rank carries more than 32768 slices.
  [[nodiscard]] std::size_t bytes() const { return kTrays * 3 * area_bytes(); }

  void lay_on(std::byte* memory) {
    for (Tray& tray : trays_) {
      tray.outgoing = memory;
      tray.incoming = memory + area_bytes();
      tray.results = memory + (2 * area_bytes());
      memory += 3 * area_bytes();
    }
  }

  /// Each of a tray's three areas holds this many rows, each of which is one message.
  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::size_t row_bytes() const { return row_bytes_; }

  Tray& tray_of(std::size_t block) { return trays_[block % kTrays]; }

  /// Whether a block's messages count as sent only when their receivers have asked for them.
  [[nodiscard]] bool waits_for_receivers(std::size_t block) const {
    return (block + 1) % blocks_unasked_ == 0;
  }

  void close() noexcept {
    for (Tray& tray : trays_) {
      tray.inward.close();
      tray.outward.close();
    }
  }

 private:
  static constexpr std::size_t kArea = std::size_t{2} << 20;

  [[nodiscard]] std::size_t area_bytes() const { return rows_ * row_bytes_; }

  std::size_t rows_;
  std::size_t row_bytes_;
  std::size_t blocks_unasked_;
  std::deque<Tray> trays_;
};

}  // namespace meshard::detail
