#pragma once

#include <algorithm>
#include <string_view>

#include "meshard/view.hpp"

namespace meshard::detail {

/// As much of a slice as lies inside the view.
template <class AnyView>
AnyView clamp(AnyView view, std::size_t offset, std::size_t count) {
  offset = std::min(offset, view.count());
  return view.slice(offset, std::min(count, view.count() - offset));
}

bool overlap(ConstView first, ConstView second);

/// Whether both name the same elements in the same dtype.
bool identical(ConstView first, ConstView second);

/// Refuses a view that cannot be memory. `role` names it in the error.
void check_view(ConstView view, std::string_view role);

/// Refuses a pair of dtypes that no kernel converts between.
void check_castable(DType from, DType to);

}  // namespace meshard::detail
