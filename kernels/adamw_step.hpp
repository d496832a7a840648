#pragma once

#include "meshard/view.hpp"

namespace meshard::kernels {

/// Four f32 views of one count.
struct AdamWTensors {
  View value;
  View grad;
  View mean;
  View variance;
};

/// One step's constants, worked out in f64 and rounded once. Per element, unfused and in f32:
///   mean     = mean * beta1 + grad * one_minus_beta1
///   variance = variance * beta2 + (grad * grad) * one_minus_beta2
///   value    = value * decay - step_size * mean / (sqrt(variance) * variance_correction + epsilon)
///   grad     = 0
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

}  // namespace meshard::kernels
