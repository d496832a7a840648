#pragma once

#include <vector>

#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {

/// first, first + step, ...: one value for each element of the parameter.
inline std::vector<double> ramp(const Param& param, double first, double step = 1) {
  std::vector<double> values(element_count(param.shape()));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = first + (step * static_cast<double>(i));
  return values;
}

inline std::int64_t flat_index(const Shape& shape, Index at) {
  std::int64_t flat = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) flat = (flat * shape[dim]) + at[dim];
  return flat;
}

/// Those of a whole tensor's values that lie in the boxes.
inline std::vector<double> elements_in(const Shape& shape, const std::vector<Box>& boxes,
                                       const std::vector<double>& whole) {
  std::vector<double> elements;
  std::vector<std::int64_t> at(shape.size());
  for (const Box& box : boxes) {
    for (std::int64_t index = 0; index < element_count(box.shape); ++index) {
      std::int64_t rest = index;
      for (std::size_t dim = at.size(); dim-- > 0; rest /= box.shape[dim])
        at[dim] = box.offset[dim] + (rest % box.shape[dim]);
      elements.push_back(whole[flat_index(shape, at)]);
    }
  }
  return elements;
}

inline std::vector<double> piece_of(const Param& param, const std::vector<double>& whole) {
  return elements_in(param.shape(), param.shard_boxes(), whole);
}

inline void set_value(const Param& param, const std::vector<double>& whole) {
  write(piece_of(param, whole), param.shard());
}

inline testing::AssertionResult has_grad(const Param& param, const std::vector<double>& whole) {
  return holds(param.shard_grad(), piece_of(param, whole)) << " in " << param.name();
}

inline void add_to(View view, std::vector<double> values) {
  const std::vector<double> old = read(view);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += old[i];
  write(values, view);
}

inline Mesh flat_mesh(const Context& context) { return {context, {{"dp", kRest}}}; }

}  // namespace meshard::test
