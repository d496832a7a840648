#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// Times the exchange of ghost cells, beside MPI and PETSc.
void run_halo_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
