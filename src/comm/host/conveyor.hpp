#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "comm/host/messages.hpp"
#include "comm/routes.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The memory and the messages of the blocks that a group has on the network at one time. Its size
/// has a bound that holds for groups of up to 32768 ranks, and its pages are touched at first use.
class Conveyor {
 public:
  /// Blocks between the one that is being sent and the one that is awaited.
  static constexpr std::size_t kLag = 3;

  /// Room for two such stretches, one behind the other.
  static constexpr std::size_t kTrays = (2 * kLag) + 1;

  struct Tray {
    std::byte* outgoing;
    std::byte* incoming;
    std::byte* results;
    Messages inward;
    Messages outward;
  };

  Conveyor(MPI_Comm comm, const Members& members, const Routes& routes, std::size_t chunk_bytes)
      // A spare row, for widening a term.
      : rows_(std::max(routes.most_carried, members.nodes.size() + 1)),
        row_bytes_(round_down(
            std::clamp(kArea / rows_, kCacheLine, std::min(chunk_bytes, kLongestMessage)),
            kCacheLine)),
        memory_(new std::byte[kTrays * 3 * area_bytes()]) {
    for (std::byte* area = memory_.get(); trays_.size() < kTrays; area += 3 * area_bytes()) {
      trays_.push_back({area, area + area_bytes(), area + (2 * area_bytes()),
                        Messages(comm, members, 2 * rows_), Messages(comm, members, 2 * rows_)});
    }
  }

  /// Each of a tray's three areas holds this many rows, each of which is one message.
  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::size_t row_bytes() const { return row_bytes_; }

  Tray& tray_of(std::size_t block) { return trays_[block % kTrays]; }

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
  std::unique_ptr<std::byte[]>
      memory_;  // NOLINT(modernize-avoid-c-arrays): a vector would touch it.
  std::deque<Tray> trays_;
};

}  // namespace meshard::detail
