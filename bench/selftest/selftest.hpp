#pragma once

#include <chrono>

#include "meshard/context.hpp"

namespace meshard::bench {

/// So that a dead link is named within the minute.
inline constexpr std::chrono::seconds kSelftestTimeout{20};

/// `meshard-bench selftest`: the ranks' binding, the links between nodes, and each collective.
void run_selftest(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
