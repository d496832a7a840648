#pragma once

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
};

///   slope = grad + weight_decay * value
///   mean  = mean * momentum + slope * one_minus_dampening
///   value = value - learning_rate * (nesterov ? slope + momentum * mean : mean)
/// Without a mean, the slope stands in for the bracket.
struct SgdStep {
  float learning_rate = 0;
  float weight_decay = 0;
  float momentum = 0;
  float one_minus_dampening = 1;
  bool nesterov = false;
};

template <class Step>
struct Update {
  UpdateTensors tensors;
  Step step;
};

/// The f64 elements that a norm works in. The result is the first.
inline constexpr std::size_t kNormWorkspace = 1 + 2048;

}  // namespace meshard::kernels
