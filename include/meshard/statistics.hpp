#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "meshard/dist_tensor.hpp"

namespace meshard {

/// A number to compute from all elements of a tensor, as DistTensor's calls of the same names do.
struct Statistic {
  enum class Kind : std::uint8_t { sum, mean, dot, norm, max_norm, min, max };

  static Statistic sum(DistTensor of) { return {Kind::sum, std::move(of)}; }
  static Statistic mean(DistTensor of) { return {Kind::mean, std::move(of)}; }
  /// For complex numbers, it conjugates the first.
  static Statistic dot(DistTensor first, DistTensor second) {
    return {Kind::dot, std::move(first), std::move(second)};
  }
  static Statistic norm(DistTensor of, Norm norm = Norm::two) {
    return {norm == Norm::two ? Kind::norm : Kind::max_norm, std::move(of)};
  }
  static Statistic min(DistTensor of) { return {Kind::min, std::move(of)}; }
  static Statistic max(DistTensor of) { return {Kind::max, std::move(of)}; }

  Kind kind = Kind::sum;
  DistTensor tensor{};
  DistTensor other{};  ///< For a dot product.
};

/// Collective and blocking. Computes them all with one collective. Their tensors lie on meshes of
/// the same ranks.
[[nodiscard]] MESHARD_API std::vector<StatisticValue> evaluate(
    const std::vector<Statistic>& statistics, Caller caller = Caller::current());

}  // namespace meshard
