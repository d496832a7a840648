#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

// The limit that a container, or any other cgroup, sets on processor time.

namespace meshard::detail {

struct CpuQuota {
  std::uint64_t cgroup = 0;  ///< Equal for the processes that share the quota. 0 means no limit.
  double cores = 0;
};

/// Ranks with a quota each may also share that of a cgroup above theirs, as in a pod of containers.
struct CpuQuotas {
  CpuQuota lowest;
  CpuQuota outermost;
};

/// Looks at this process's cgroup and those above it, in version 1 or 2 of cgroups. `root` is the
/// folder that holds proc and sys.
CpuQuotas find_cpu_quotas(const std::filesystem::path& root = "/");

/// How many of `cores` the processes with these quotas can keep busy together: at least 1.
int cores_within(std::span<const CpuQuotas> quotas, int cores);

}  // namespace meshard::detail
