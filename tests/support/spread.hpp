#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <random>
#include <vector>

#include "meshard/axis.hpp"
#include "meshard/layout.hpp"
#include "meshard/shape.hpp"

// Random distributed tensors, and a reference for them on one process. It goes element by element,
// and shares no code with the library.

namespace meshard::test {

struct Grid {
  /// Over all of `world` ranks or some, in their order or another.
  static Grid draw(std::mt19937_64& random, int world, bool over_all);

  std::vector<Axis> axes;
  std::vector<int> ranks;

  friend bool operator==(const Grid&, const Grid&) = default;
};

Shape draw_shape(std::mt19937_64& random, std::int64_t most_elements);

/// By rank, the values of its part in row-major order.
using Parts = std::vector<std::vector<double>>;

struct Spread {
  /// `ops` are those that partial axes may have. With `like`, it keeps much of that one's layout.
  static Spread draw(std::mt19937_64& random, const Grid& grid, const Shape& shape,
                     const std::vector<Op>& ops, const Spread* like = nullptr);

  /// -1 for a rank that is not in the mesh.
  [[nodiscard]] int coordinate(int rank, const std::string& axis) const;
  [[nodiscard]] Box box(int rank) const;

  /// The flat indices, in the whole tensor, of the rank's elements.
  [[nodiscard]] std::vector<std::int64_t> elements(int rank) const;

  /// Small whole numbers, whose sums and averages over any axes are exact in bf16.
  [[nodiscard]] Parts draw_parts(std::mt19937_64& random, int world) const;

  /// The tensor's value. It is NaN where replicas differ.
  [[nodiscard]] std::vector<double> value_of(const Parts& parts) const;

  friend std::ostream& operator<<(std::ostream& out, const Spread& spread);

  Grid grid;
  Shape shape;
  Layout layout;
};

struct Traffic {
  std::int64_t elements = 0;
  /// Replicas of a partial source may each reduce, in place of one that sends to the others.
  bool is_exact = true;
};

/// The fewest elements that must pass between ranks.
Traffic least_traffic(const Spread& from, const Spread& to);

}  // namespace meshard::test
