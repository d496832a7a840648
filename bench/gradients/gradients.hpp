#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// `argv[0]` is the benchmark's name.
void run_gradients_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
