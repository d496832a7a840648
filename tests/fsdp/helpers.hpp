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

/// This rank's piece of a whole tensor's values.
inline std::vector<double> piece_of(const Param& param, const std::vector<double>& whole) {
  const auto piece = std::span(whole).subspan(param.shard_offset(), param.shard().count());
  return {piece.begin(), piece.end()};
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
