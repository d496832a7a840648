#pragma once

#include <cstddef>

#include "meshard/dtype.hpp"

namespace meshard::detail {

/// One rank's part in a group's allocation.
struct AllocationRequest {
  std::size_t count = 0;
  DType dtype = DType::u8;
  bool symmetric = false;  ///< See AllocateOptions.
  /// So many elements at the end are padding. On the host they take no memory until they are
  /// written.
  std::size_t padding = 0;
};

}  // namespace meshard::detail
