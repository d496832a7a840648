#pragma once

#include <cstdint>
#include <vector>

#include "meshard/version.h"

namespace meshard {

/// A tensor's size in each dimension, row-major. The empty shape is a scalar.
using Shape = std::vector<std::int64_t>;

/// A rectangular part of a tensor.
struct Box {
  std::vector<std::int64_t> offset;
  Shape shape;

  friend bool operator==(const Box&, const Box&) = default;
};

/// Throws if a size is negative, or if the tensor has more than 2^54 elements.
[[nodiscard]] MESHARD_API std::int64_t element_count(const Shape& shape);

}  // namespace meshard
