#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "meshard/shape.hpp"

namespace meshard::detail {

/// Consecutive elements of a tensor in row-major order.
struct FlatRange {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  friend bool operator==(const FlatRange&, const FlatRange&) = default;
};

/// Of a dense array: the elements from one index to the next, in each dimension.
std::vector<std::int64_t> strides_of(const Shape& shape);

/// One of the parts of `count` elements whose lengths differ by at most 1.
FlatRange even_part(std::int64_t count, std::int64_t parts, std::int64_t part);

/// The range as at most 2 x ndim - 1 boxes, in order. None is empty.
std::vector<Box> boxes_of_range(const Shape& shape, FlatRange range);

/// Whether the box has the tensor's dimensions and lies inside it.
bool lies_inside(const Box& box, const Shape& shape);

/// Visits the boxes' elements in order, as the fewest ranges of the whole tensor.
void for_each_range(const Shape& shape, const std::vector<Box>& boxes,
                    const std::function<void(FlatRange)>& visit);

}  // namespace meshard::detail
