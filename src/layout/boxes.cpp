#include "layout/boxes.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// The largest box that starts at the range's first element and stays within the range.
Box leading_box(const Shape& shape, const std::vector<std::int64_t>& strides, FlatRange range) {
  Box box{.offset = Shape(shape.size(), 0), .shape = shape};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    box.offset[dim] = range.begin / strides[dim] % shape[dim];
    box.shape[dim] = 1;
    if (range.begin % strides[dim] == 0 && range.count >= strides[dim]) {
      box.shape[dim] = std::min(range.count / strides[dim], shape[dim] - box.offset[dim]);
      break;
    }
  }
  return box;
}

}  // namespace

std::vector<std::int64_t> strides_of(const Shape& shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t dim = shape.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
  }
  return strides;
}

std::int64_t reach_of(const Shape& shape, const std::vector<std::int64_t>& strides) {
  std::vector<std::size_t> dims(shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, {}, [&](std::size_t dim) { return strides[dim]; });
  std::int64_t reach = 1;
  for (const std::size_t dim : dims) {
    if (shape[dim] == 1) continue;
    if (strides[dim] < 0) refuse("the strides [{}] must not be negative", join(strides));
    if (strides[dim] < reach) {
      refuse(
          "with the strides [{}], the elements of the shape [{}] would overlap: dimension {} "
          "needs a stride of at least {}",
          join(strides), join(shape), dim, reach);
    }
    if (strides[dim] > (static_cast<std::int64_t>(kMaxCount) - reach) / (shape[dim] - 1)) {
      refuse("the strides [{}] reach further than any memory does", join(strides));
    }
    reach += (shape[dim] - 1) * strides[dim];
  }
  return reach;
}

bool are_dense(const Shape& shape, const std::vector<std::int64_t>& strides) {
  std::int64_t dense = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; dense *= shape[dim]) {
    if (shape[dim] > 1 && strides[dim] != dense) return false;
  }
  return true;
}

std::size_t count_in(const std::vector<Box>& boxes) {
  std::size_t count = 0;
  for (const Box& box : boxes) count += element_count(box.shape);
  return count;
}

FlatRange even_part(std::int64_t count, std::int64_t parts, std::int64_t part) {
  const auto start = [&](std::int64_t of) {
    return (count / parts * of) + std::min(of, count % parts);
  };
  return {.begin = start(part), .count = start(part + 1) - start(part)};
}

std::vector<Box> boxes_of_range(const Shape& shape, FlatRange range) {
  const std::vector<std::int64_t> strides = strides_of(shape);
  std::vector<Box> boxes;
  while (range.count > 0) {
    boxes.push_back(leading_box(shape, strides, range));
    const std::int64_t taken = element_count(boxes.back().shape);
    range = {.begin = range.begin + taken, .count = range.count - taken};
  }
  return boxes;
}

Box intersection(const Box& first, const Box& second) {
  Box shared = first;
  for (std::size_t dim = 0; dim < first.shape.size(); ++dim) {
    const std::int64_t end =
        std::min(first.offset[dim] + first.shape[dim], second.offset[dim] + second.shape[dim]);
    shared.offset[dim] = std::max(first.offset[dim], second.offset[dim]);
    shared.shape[dim] = std::max<std::int64_t>(end - shared.offset[dim], 0);
  }
  return shared;
}

bool lies_inside(const Box& box, const Shape& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.offset[dim] < 0 || box.shape[dim] < 0) return false;
    if (box.shape[dim] > shape[dim] - box.offset[dim]) return false;
  }
  return true;
}

std::int64_t flat_index_of(const Shape& shape, const Box& box, std::int64_t index) {
  std::int64_t flat = 0;
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; stride *= shape[dim]) {
    flat += (box.offset[dim] + (index % box.shape[dim])) * stride;
    index /= box.shape[dim];
  }
  return flat;
}

std::int64_t elements_before(const Shape& shape, const Box& box, std::int64_t flat) {
  std::int64_t stride = element_count(shape);
  std::int64_t inner = element_count(box.shape);
  if (flat >= stride || inner == 0) return inner;
  std::int64_t count = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    stride /= shape[dim];
    inner /= box.shape[dim];
    const std::int64_t index = (flat / stride % shape[dim]) - box.offset[dim];
    count += std::clamp<std::int64_t>(index, 0, box.shape[dim]) * inner;
    if (index < 0 || index >= box.shape[dim]) break;
  }
  return count;
}

void for_each_run(const Shape& shape, const Box& box, FlatRange stretch,
                  const std::function<void(FlatRange)>& visit) {
  // A run spans the trailing dimensions that the box covers whole, and one more.
  std::int64_t run = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    run *= box.shape[dim];
    if (box.shape[dim] != shape[dim]) break;
  }
  while (stretch.count > 0) {
    const std::int64_t count = std::min(run - (stretch.begin % run), stretch.count);
    visit({flat_index_of(shape, box, stretch.begin), count});
    stretch = {stretch.begin + count, stretch.count - count};
  }
}

}  // namespace meshard::detail
