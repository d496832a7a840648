#pragma once

#include <cstdint>

#include "kernels/on_both.hpp"
#include "meshard/view.hpp"

// What the kernels that inspect gradients take. Their results are i32 in device memory.

namespace meshard::kernels {

struct InspectedGrad {
  View piece;  ///< f32, bf16 or f16.
  /// Above 0. It stands for the parameter if the piece has a value that is not finite.
  std::int32_t id = 0;
  /// Unless it is null, this is set to 1 if the piece has a value other than zero.
  std::int32_t* is_used = nullptr;
};

/// The ids of parameters whose gradients are not finite, or 0. Either one skips a step.
struct Culprits {
  [[nodiscard]] MESHARD_ON_BOTH bool any() const { return own != 0 || joint != 0; }

  std::int32_t own = 0;    ///< Among the model's parameters.
  std::int32_t joint = 0;  ///< Among those of all models that shared its norm.
};

struct SkipCount {
  std::int32_t steps = 0;
  Culprits latest;
};

/// The i32 that a model keeps for its SkipCount and its Culprits.
inline constexpr std::size_t kGradCheckWords =
    (sizeof(SkipCount) + sizeof(Culprits)) / sizeof(std::int32_t);

/// Whether two sums of squares are those of one gradient, added up in different orders.
MESHARD_ON_BOTH inline bool is_same_sum(double first, double second) {
  return first - second <= 1e-9 * first && second - first <= 1e-9 * first;
}

}  // namespace meshard::kernels
