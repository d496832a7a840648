#pragma once

#include <string>

#include "meshard/fsdp_options.hpp"

namespace meshard::detail {

/// Whether a parameter that is stored in this dtype can have gradients, and be cast or quantized.
constexpr bool is_trainable_dtype(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

void check_precision(const Precision& precision);

/// The three have been checked.
ResolvedPrecision resolve_precision(const Precision& of_param, const Precision& of_unit,
                                    const Precision& of_model);

/// "f32 stored, bf16 in passes, bf16 gradients reduced into f32".
std::string describe(const ResolvedPrecision& policy);

}  // namespace meshard::detail
