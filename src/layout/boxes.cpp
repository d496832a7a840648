#include "layout/boxes.hpp"

#include <algorithm>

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

bool lies_inside(const Box& box, const Shape& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.offset[dim] < 0 || box.shape[dim] < 0) return false;
    if (box.shape[dim] > shape[dim] - box.offset[dim]) return false;
  }
  return true;
}

void for_each_range(const Shape& shape, const std::vector<Box>& boxes,
                    const std::function<void(FlatRange)>& visit) {
  const std::vector<std::int64_t> strides = strides_of(shape);
  FlatRange pending;
  for (const Box& box : boxes) {
    const std::int64_t count = element_count(box.shape);
    // A run spans the trailing dimensions that the box covers whole, and one more.
    std::int64_t run = 1;
    for (std::size_t dim = shape.size(); dim-- > 0;) {
      run *= box.shape[dim];
      if (box.shape[dim] != shape[dim]) break;
    }
    for (std::int64_t done = 0; done < count; done += run) {
      std::int64_t begin = 0;
      std::int64_t rest = done;
      for (std::size_t dim = shape.size(); dim-- > 0; rest /= box.shape[dim]) {
        begin += (box.offset[dim] + rest % box.shape[dim]) * strides[dim];
      }
      if (pending.begin + pending.count != begin) {
        if (pending.count > 0) visit(pending);
        pending = {.begin = begin, .count = 0};
      }
      pending.count += run;
    }
  }
  if (pending.count > 0) visit(pending);
}

}  // namespace meshard::detail
