#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "core/arithmetic.hpp"
#include "meshard/view.hpp"

// The checks are inline, because a small collective takes little longer than they do.

namespace meshard::detail {

/// As much of a slice as lies inside the view.
template <class AnyView>
[[gnu::always_inline]] inline AnyView clamp(AnyView view, std::size_t offset, std::size_t count) {
  offset = std::min(offset, view.count());
  return view.slice(offset, std::min(count, view.count() - offset));
}

/// Complex numbers as twice as many real ones. Any other view stays as it is.
template <class AnyView>
AnyView as_real(AnyView view) {
  if (!is_complex(view.dtype())) return view;
  return {view.data(), 2 * view.count(), view.dtype() == DType::c64 ? DType::f32 : DType::f64,
          view.device()};
}

/// Whether kernels move an element as two numbers: a complex number, or a value and its index.
constexpr bool has_halves(DType dtype) { return is_complex(dtype) || is_located(dtype); }

/// The dtype in which they move each of those.
constexpr DType half_of(DType dtype) { return size_of(dtype) == 8 ? DType::f32 : DType::f64; }

inline bool overlap(ConstView first, ConstView second) {
  const auto first_begin = reinterpret_cast<std::uintptr_t>(first.data());
  const auto second_begin = reinterpret_cast<std::uintptr_t>(second.data());
  return first.count() > 0 && second.count() > 0 && first_begin < second_begin + second.bytes() &&
         second_begin < first_begin + first.bytes();
}

/// Whether both name the same elements in the same dtype.
inline bool identical(ConstView first, ConstView second) {
  return first.data() == second.data() && first.count() == second.count() &&
         first.dtype() == second.dtype();
}

constexpr bool castable(DType from, DType to) {
  return from == to || (is_castable_float(from) && is_castable_float(to)) ||
         (is_complex(from) && is_complex(to));
}

constexpr bool is_known(DType dtype) { return static_cast<std::size_t>(dtype) < kSizes.size(); }

/// For a dtype that comes without a view.
void check_dtype(DType dtype);

/// The same for that of a tensor or a checkpoint.
void check_tensor_dtype(DType dtype, std::string_view role);

void check_unusual_view(ConstView view, std::string_view role);
[[noreturn]] void refuse_cast(DType from, DType to);

/// Whether it is a view of host memory that needs no further check.
inline bool is_usual(ConstView view) {
  return view.device() == Device::host && is_known(view.dtype()) &&
         view.count() <= (view.data() != nullptr ? kMaxCount : 0);
}

/// Refuses a view that cannot be memory. `role` names it in the error.
inline void check_view(ConstView view, std::string_view role) {
  if (!is_usual(view)) check_unusual_view(view, role);
}

/// Refuses a pair of dtypes that no kernel converts between.
inline void check_castable(DType from, DType to) {
  if (!castable(from, to)) refuse_cast(from, to);
}

}  // namespace meshard::detail
