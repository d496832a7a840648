#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// Times the other ops and forms of the collectives, beside MPI.
void run_variants_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
