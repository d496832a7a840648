#pragma once

#include <array>
#include <cstddef>

#include "meshard/dtype.hpp"
#include "meshard/reduction.hpp"

namespace meshard::kernels {

/// An element, repeated to fill 16 bytes.
using Pattern = std::array<std::byte, 16>;

/// The element that changes no other in a reduction by `op`. That of a Located has the index -1.
Pattern identity_of(Op op, DType dtype);

}  // namespace meshard::kernels
