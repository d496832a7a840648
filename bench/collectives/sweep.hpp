#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

void run_collective_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
