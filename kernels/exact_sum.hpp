#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/exact_terms.hpp"

namespace meshard::kernels {

/// A sum that has not been rounded. Its results are rounded once, to the nearest f64 with ties to
/// even, in integer arithmetic. A sum that is exactly zero is +0.
class ExactSum {
 public:
  using Words = std::span<std::int64_t, kSumWords>;
  using Lane = Located<std::int64_t>;

  /// Three words share a lane of merge_statistics, which leaves 31 bits for the carries of the
  /// ranks.
  static constexpr std::size_t kLanes = kSumWords / 3;

  static ExactSum of(ExactNumber term);

  /// Brings each limb but the last into 32 bits, which makes room for more additions.
  static void carry(Words words);

  /// Takes words as add_product leaves them.
  void add(std::span<const std::int64_t, kSumWords> words);

  void to_lanes(std::span<Lane, kLanes> lanes) const;
  static ExactSum from_lanes(std::span<const Lane, kLanes> lanes);

  [[nodiscard]] double divided_by(std::uint64_t count) const;
  /// Of a sum of squares.
  [[nodiscard]] double square_root() const;

 private:
  std::array<std::int64_t, kSumWords> words_{};
};

}  // namespace meshard::kernels
