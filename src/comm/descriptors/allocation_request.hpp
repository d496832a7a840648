#pragma once

#include <cstddef>

#include "meshard/dtype.hpp"

namespace meshard::detail {

/// What one rank asks for in a collective allocation.
struct AllocationRequest {
  std::size_t count = 0;
  DType dtype = DType::u8;
  bool symmetric = false;  ///< See AllocateOptions.
  /// The number of elements at the end that are padding. On the host, padding takes no memory until
  /// it is written.
  std::size_t padding = 0;
};

}  // namespace meshard::detail
