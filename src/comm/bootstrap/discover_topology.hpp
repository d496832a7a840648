#pragma once

#include <mpi.h>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/topology.hpp"
#include "meshard/context_options.hpp"

namespace meshard::detail {

/// Collective over all ranks of a context, which are those of `comm`.
Topology discover_topology(MPI_Comm comm, Bootstrap& everyone, const ContextOptions& settings);

}  // namespace meshard::detail
