#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// Before MPI starts: sets what MPI is fastest with, where the user has not. Returns the thread
/// level.
int prepare_mpi_for_step(int argc, char** argv);

/// `meshard-bench step`. The arguments begin with that word.
void run_step_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
