#pragma once

#include <functional>

#include "comm/api/communicator.hpp"
#include "kernels/box_copy.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// A box of a tensor in this rank's memory, which the host writes or reads. Its calls block.
struct Patch {
  /// Takes the row-major index of a run of the box's elements, and host memory for them.
  using Run = std::function<void(std::size_t begin, View values)>;

  void write(const Run& give) const;
  void read(const Run& take) const;
  void zero() const;

  [[nodiscard]] DeviceStream& stream() const;
  [[nodiscard]] bool is_dense() const;

  Environment& environment;
  const Shape& whole;
  const Box& box;
  const std::vector<std::int64_t>& strides;
  View memory;
  std::size_t count;
  /// False for the terms of a sum that hold zeros when the tensor is written.
  bool takes_values = true;
};

}  // namespace meshard::detail
