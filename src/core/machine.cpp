#include "core/machine.hpp"

#include <sys/sysinfo.h>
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

std::vector<int> cpus_in(const cpu_set_t& mask) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<int> allowed_cpus() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  sched_getaffinity(0, sizeof(mask), &mask);
  return cpus_in(mask);
}

std::size_t physical_memory() {
  static const std::size_t bytes = [] {
    struct sysinfo machine{};
    return sysinfo(&machine) == 0 ? (machine.totalram + machine.totalswap) * machine.mem_unit
                                  : std::size_t{1} << 40;
  }();
  return bytes;
}

}  // namespace meshard::detail
