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

/// The elements from a part's first to its last. Refuses strides that give two indices one place.
std::int64_t reach_of(const Shape& shape, const std::vector<std::int64_t>& strides);

/// Whether these strides lay the elements out as strides_of does.
bool are_dense(const Shape& shape, const std::vector<std::int64_t>& strides);

/// The elements of all the boxes.
std::size_t count_in(const std::vector<Box>& boxes);

/// One of the parts of `count` elements whose lengths differ by at most 1.
FlatRange even_part(std::int64_t count, std::int64_t parts, std::int64_t part);

/// The range as at most 2 x ndim - 1 boxes, in order. None is empty.
std::vector<Box> boxes_of_range(const Shape& shape, FlatRange range);

/// What two boxes of one tensor share, which may be empty.
Box intersection(const Box& first, const Box& second);

/// Whether the box has the tensor's dimensions and lies inside it.
bool lies_inside(const Box& box, const Shape& shape);

/// The row-major index in the whole tensor of the box's element with this one.
std::int64_t flat_index_of(const Shape& shape, const Box& box, std::int64_t index);

/// How many of the box's elements come before this row-major index of the whole tensor.
std::int64_t elements_before(const Shape& shape, const Box& box, std::int64_t flat);

/// Visits a stretch of the box's elements in order, as ranges of the whole tensor.
void for_each_run(const Shape& shape, const Box& box, FlatRange stretch,
                  const std::function<void(FlatRange)>& visit);

}  // namespace meshard::detail
