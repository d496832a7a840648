#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/stochastic_rounding.hpp"
#include "meshard/view.hpp"

// The optimizers' steps. Their constants are worked out in f64 and rounded once. The arithmetic is
// unfused and in f32, and ends by zeroing the gradient.

namespace meshard::kernels {

/// Views of one count. The first two are f32, bf16 or f16. The moments are f32, or empty if unused.
struct UpdateTensors {
  View value;
  View grad;
  View mean{};
  View variance{};
  /// For stochastic rounding: where the parameter's part lies, in device memory, and the index in
  /// that part of the first value.
  const PartPlace* part = nullptr;
  std::uint64_t first = 0;
};

///   mean     = mean * beta1 + grad * one_minus_beta1
///   variance = variance * beta2 + (grad * grad) * one_minus_beta2
///   value    = value * decay - step_size * mean / (sqrt(variance) * variance_correction + epsilon)
struct AdamWStep {
  float beta1 = 0;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float decay = 1;
  float step_size = 0;
  float variance_correction = 1;
  float epsilon = 0;
  RoundingNoise noise{};
};

///   slope = grad + weight_decay * value
///   mean  = mean * momentum + slope * one_minus_dampening
///   value = value - learning_rate * (nesterov ? slope * slope_share + momentum * mean : mean)
/// Without a mean, the slope stands in for the bracket.
struct SgdStep {
  float learning_rate = 0;
  float weight_decay = 0;
  float momentum = 0;
  float one_minus_dampening = 1;
  bool nesterov = false;
  float slope_share = 1;
  RoundingNoise noise{};
};

/// By repeated squaring, because the host's pow and a GPU's round differently.
MESHARD_ON_BOTH inline double whole_power(double base, std::int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) power *= base;
  }
  return power;
}

// A rule gives the constants of a parameter's n-th step, counted from 1.

struct AdamWRule {
  using Step = AdamWStep;

  [[nodiscard]] MESHARD_ON_BOTH Step at(std::int64_t number) const {
    Step step = constant;
    step.step_size = static_cast<float>(learning_rate / (1 - whole_power(beta1, number)));
    step.variance_correction = static_cast<float>(1 / sqrt(1 - whole_power(beta2, number)));
    return step;
  }

  Step constant;  ///< Without the bias corrections.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  std::uint64_t rounding_seed = 0;
};

struct SgdRule {
  using Step = SgdStep;

  [[nodiscard]] MESHARD_ON_BOTH Step at(std::int64_t number) const {
    Step step = constant;
    if (number == 1 && mean_starts_as_slope) step.one_minus_dampening = 1;
    return step;
  }

  Step constant;
  bool mean_starts_as_slope = true;
  std::uint64_t rounding_seed = 0;
};

/// A parameter's applied steps.
struct StepCounts {
  std::int64_t with_moments = 0;
  std::int64_t without_moments = 0;
};

/// Counts one more step, and returns its constants.
template <class Rule>
MESHARD_ON_BOTH typename Rule::Step next_step(const Rule& rule, bool uses_moments,
                                              StepCounts& counts) {
  counts.with_moments += uses_moments ? 1 : 0;
  counts.without_moments += uses_moments ? 0 : 1;
  typename Rule::Step step = rule.at(uses_moments ? counts.with_moments : 1);
  step.noise = RoundingNoise::of(rule.rounding_seed, counts.with_moments + counts.without_moments);
  return step;
}

enum class UpdateAction : std::int32_t {
  apply,
  leave,      ///< No rank has a gradient for the parameter.
  zero_grad,  ///< The whole step is skipped.
};

/// What an update will do. It lies in device memory, because only a GPU knows in time whether the
/// gradients are finite, and whether another rank has used the parameter.
template <class Step>
struct alignas(16) UpdatePlan {
  Step step;
  UpdateAction action = UpdateAction::apply;
};

/// The pointers are to device memory. So a CUDA graph does not freeze the rule.
template <class Rule>
struct PlanRequest {
  const Rule* rule = nullptr;
  const std::int32_t* is_used = nullptr;
  StepCounts* steps = nullptr;  ///< Null if they are not counted.
  UpdatePlan<typename Rule::Step>* plan = nullptr;
  bool uses_moments = false;
};

template <class Step>
struct Update {
  UpdateTensors tensors;
  const UpdatePlan<Step>* plan = nullptr;
};

/// The f64 elements that a norm works in. The result is the first.
inline constexpr std::size_t kNormWorkspace = 1 + 2048;

}  // namespace meshard::kernels
