#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "meshard/view.hpp"

namespace meshard::detail {

/// An array that is not empty. `memory` starts at its first element.
struct StridedArray {
  ConstView memory;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
};

/// Whether any byte belongs to an element of both. It allocates nothing. It gives no answer if the
/// search takes over a million steps, which needs unlike strides and millions of rows.
std::optional<bool> share_bytes(const StridedArray& first, const StridedArray& second);

}  // namespace meshard::detail
