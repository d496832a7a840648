#pragma once

#include <span>

#include "kernels/adamw_step.hpp"
#include "meshard/view.hpp"

// The host's kernels. They run at once, on the widest SIMD target that the CPU has, and every
// target gives the same bits (NaN payloads aside). Pointers need no alignment.

namespace meshard::kernels::host {

/// Rounds once, to nearest even. The views have one count, and are identical or apart.
void cast(ConstView input, View output);

struct Reduction {
  /// At least one. Each has the output's count; one may be the output itself.
  std::span<const void* const> inputs;
  DType input_dtype = DType::f32;
  View output;
  double divisor = 1;
  bool accumulate = false;
};

/// output = (inputs[0] + inputs[1] + ...) / divisor, plus the old output if it accumulates:
/// in that order, in one pass, and rounded to the output's dtype once.
/// Integers wrap, and their division truncates.
void reduce(const Reduction& reduction);

/// Summed in f64. Any float dtype.
double sum_of_squares(ConstView input);

/// `values` is f32.
void scale(View values, float factor);

void adamw(const AdamWTensors& tensors, const AdamWStep& step);

/// The name of the SIMD target in use.
const char* simd_target();

}  // namespace meshard::kernels::host
