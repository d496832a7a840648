#pragma once

#include <sched.h>

#include <cstddef>
#include <string>
#include <vector>

// What the operating system says about the machine that this process runs on.

namespace meshard::detail {

std::string host_name();

/// "unknown" where Linux does not say.
std::string cpu_name();

/// The hardware threads in an affinity mask, in order.
std::vector<int> cpus_in(const cpu_set_t& mask);

/// The hardware threads that this thread may run on, in order.
std::vector<int> allowed_cpus();

/// The bytes of RAM and swap.
std::size_t physical_memory();

}  // namespace meshard::detail
