#pragma once

#include <cstdint>
#include <ostream>

namespace meshard::test {

/// What this process holds. Linking footprint.cpp also counts the MPI communicators that it makes.
struct Footprint {
  static Footprint now();

  std::int64_t heap_bytes = 0;
  std::int64_t resident_bytes = 0;  ///< Without shared memory.
  std::int64_t shared_bytes = 0;    ///< meshard's, of all ranks on the node.
  std::int64_t address_bytes = 0;
  /// Of those, without access. malloc reserves 64 MiB whenever a thread first needs its own arena.
  std::int64_t reserved_bytes = 0;
  std::int64_t mappings = 0;
  std::int64_t descriptors = 0;
  std::int64_t communicators = 0;

  friend std::ostream& operator<<(std::ostream& out, const Footprint& footprint);
};

}  // namespace meshard::test
