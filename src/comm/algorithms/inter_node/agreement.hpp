#pragma once

#include <cstdint>

#include "meshard/peer.hpp"

namespace meshard::detail {

/// What the members of a long call across nodes tell each other with their signatures, before any
/// data moves. After the exchange, each has the merged value of all.
struct Agreement {
  // Each bit is set if it is true of any member.
  static constexpr std::uint64_t kEnqueued = 1;  ///< Its call is not a blocking one.
  /// It could hand MPI a buffer that must come back, or one from Group::allocate that need not.
  static constexpr std::uint64_t kOffersOrdinary = 2;
  static constexpr std::uint64_t kOffersLibrary = 4;
  static constexpr std::uint64_t kStages = 8;  ///< It has a buffer that MPI cannot use as it is.
  /// The others may have waited for it for so long that they have given up. See DirectBuffers.
  static constexpr std::uint64_t kMayBeLate = 16;

  /// Two ranks of an all_to_all_v that disagree on a count.
  struct UnequalCounts {
    int sender = kNobody;
    int receiver = kNobody;
    std::uint64_t sent = 0;
    std::uint64_t expected = 0;
  };

  [[nodiscard]] bool has(std::uint64_t bits) const { return (facts & bits) != 0; }

  /// `next` is that of the members that follow.
  void merge(const Agreement& next) {
    facts |= next.facts;
    balance += next.balance;
    if (unequal.sender == kNobody) unequal = next.unequal;
  }

  std::uint64_t facts = 0;
  std::uint64_t balance = 0;  ///< The sum of Call::balance_of_slices.
  UnequalCounts unequal{};
};

}  // namespace meshard::detail
