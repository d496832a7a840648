#pragma once

#include "meshard/meshard.hpp"
#include "support/spread.hpp"

namespace meshard::test {

/// A random layout over memory with gaps between its elements, or over the tensor's own.
struct Drawn {
  Drawn(const Context& context, std::mt19937_64& random, const Shape& shape, DType dtype)
      : Drawn(context, random, Grid::draw(random, context.size(), random() % 2 == 0), shape,
              dtype) {}

  Drawn(const Context& context, std::mt19937_64& random, const Grid& grid, const Shape& shape,
        DType dtype)
      : spread(Spread::draw(random, grid, shape, {})) {
    const Mesh mesh(context, spread.grid.axes, {.ranks = spread.grid.ranks});
    const Shape part = box_of(mesh, shape, spread.layout, context.rank()).shape;
    if (random() % 2 == 0) {
      tensor = DistTensor(mesh, shape, dtype, spread.layout);
      return;
    }
    // Column-major, with a ghost cell in each dimension.
    std::vector<std::int64_t> strides;
    std::int64_t count = 1;
    for (const std::int64_t length : part)
      strides.push_back(std::exchange(count, count * (length + 1)));
    memory = context.allocate(count, dtype);
    tensor = DistTensor::wrap(mesh, shape, spread.layout, {memory, part, strides});
  }

  Spread spread;
  Buffer memory;
  DistTensor tensor;
};

}  // namespace meshard::test
