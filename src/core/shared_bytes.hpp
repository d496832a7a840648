#pragma once

#include <cstddef>
#include <memory>

namespace meshard::detail {

/// Memory that MPI can keep after its owner has gone.
using SharedBytes = std::shared_ptr<std::byte[]>;  // NOLINT(*-c-arrays)

/// Its pages take no memory until they are written, unlike a vector's.
inline SharedBytes make_shared_bytes(std::size_t bytes) {
  return std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(*-c-arrays)
}

}  // namespace meshard::detail
