#include "core/machine.hpp"

#include <sched.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "core/text.hpp"

namespace meshard::detail {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string cpu_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name")) return std::string(split(line, ':').back());
  }
  return "unknown";
}

std::vector<int> allowed_cpus() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  sched_getaffinity(0, sizeof(mask), &mask);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<std::size_t> free_shared_memory() {
  struct statvfs status{};
  if (statvfs("/dev/shm", &status) != 0) return std::nullopt;
  return status.f_bavail * status.f_frsize;
}

}  // namespace meshard::detail
