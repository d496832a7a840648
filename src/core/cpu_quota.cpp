#include "core/cpu_quota.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// 0 without a limit, which version 2 writes as "max" and version 1 as -1.
double cores_allowed_by(const std::filesystem::path& cgroup) {
  double quota = 0;
  double period = 0;
  std::ifstream(cgroup / "cpu.max") >> quota >> period;
  std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
  std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

CpuQuotas find_cpu_quotas(const std::filesystem::path& root) {
  CpuQuotas found;
  std::ifstream memberships(root / "proc/self/cgroup");
  // A line is "number:controllers:path". Version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), "cpu") == 0) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    // A container may see only its own cgroup, at the mount itself, so missing folders are normal.
    for (auto inside = std::filesystem::path(path).relative_path();;
         inside = inside.parent_path()) {
      const double cores = cores_allowed_by(mount / inside);
      struct stat folder{};
      if (cores > 0 && stat((mount / inside).c_str(), &folder) == 0) {
        found.outermost = {.cgroup = folder.st_ino, .cores = cores};
        if (found.lowest.cgroup == 0 || cores <= found.lowest.cores) found.lowest = found.outermost;
      }
      if (inside.empty()) break;
    }
  }
  return found;
}

int cores_within(std::span<const CpuQuotas> quotas, int cores) {
  for (const auto level : {&CpuQuotas::lowest, &CpuQuotas::outermost}) {
    std::map<std::uint64_t, double> by_cgroup;
    for (const CpuQuotas& each : quotas) by_cgroup[(each.*level).cgroup] = (each.*level).cores;
    if (by_cgroup.contains(0)) continue;
    double all = 0;
    for (const auto& [cgroup, allowed] : by_cgroup) all += allowed;
    cores = static_cast<int>(std::clamp<double>(all, 1, cores));
  }
  return cores;
}

}  // namespace meshard::detail
