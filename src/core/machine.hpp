#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

// What the operating system says about the machine that this process runs on.

namespace meshard::detail {

std::string host_name();

/// "unknown" where Linux does not say.
std::string cpu_name();

/// The hardware threads that this thread may run on, in order.
std::vector<int> allowed_cpus();

/// The bytes left in /dev/shm, if there is one.
std::optional<std::size_t> free_shared_memory();

}  // namespace meshard::detail
