#pragma once

#include <cstddef>
#include <span>

#include "meshard/dtype.hpp"

namespace meshard::detail {

/// Whether none of these floats or complex numbers is NaN or infinite. They need no alignment.
bool are_finite(std::span<const std::byte> elements, DType dtype);

}  // namespace meshard::detail
