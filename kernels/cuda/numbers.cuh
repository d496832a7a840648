#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/float8.hpp"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {

/// Exact, since `Lane` is at least as wide as T.
template <class Lane, class T>
__device__ Lane widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__half_raw{value.bits});
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat162float(__nv_bfloat16_raw{value.bits});
  } else if constexpr (Float8<T>) {
    return from_float8(value);
  } else {
    return value;
  }
}

/// Rounds once, to nearest even: an f64 is not rounded to f32 first.
template <class T, class Lane>
__device__ T narrow(Lane value) {
  constexpr bool kFromDouble = std::is_same_v<Lane, double>;
  if constexpr (std::is_same_v<T, Float16> && kFromDouble) {
    return {__half_raw(__double2half(value)).x};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_raw(__float2half_rn(value)).x};
  } else if constexpr (std::is_same_v<T, BFloat16> && kFromDouble) {
    return {__nv_bfloat16_raw(__double2bfloat16(value)).x};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
  } else if constexpr (Float8<T> && kFromDouble) {
    return to_float8<T>(rounded_to_odd(value));
  } else if constexpr (Float8<T>) {
    return to_float8<T>(value);
  } else {
    return static_cast<T>(value);
  }
}

template <class Out, class In>
__device__ Out convert(In value) {
  if constexpr (std::is_same_v<In, Out>) {
    return value;
  } else {
    return narrow<Out>(widen<LaneFor<In, Out>>(value));
  }
}

}  // namespace meshard::kernels::cuda
