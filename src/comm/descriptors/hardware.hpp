#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/descriptors/topology.hpp"

// The packages, NUMA domains and caches of this machine, as hwloc reports them.

namespace meshard::detail {

/// One hardware thread.
struct Cpu {
  Place place;
  std::size_t own_cache_bytes = 0;     ///< The second level.
  std::size_t shared_cache_bytes = 0;  ///< The third level.
};

/// This machine's hardware threads, by the operating system's numbers. They are read once in a
/// process. That opens many files, so only one rank of a machine should call it.
const std::vector<Cpu>& real_cpus();

/// The hardware threads of a machine with the shape of ContextOptions::pretend_topology.
std::vector<Cpu> pretended_cpus(const std::vector<int>& shape);

/// Where a rank runs, and how much of the cache it can count on.
struct RankHardware {
  Place place;
  std::size_t cache_bytes = 0;
};

/// Takes the hardware threads on which each rank of a machine may run. A rank that may move between
/// two caches, domains or packages has none at that level.
std::vector<RankHardware> locate_ranks(std::span<const Cpu> cpus,
                                       const std::vector<std::vector<int>>& allowed);

}  // namespace meshard::detail
