#pragma once

#include <mpi.h>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/topology.hpp"
#include "meshard/context_options.hpp"

namespace meshard::detail {

/// Finds the node of every rank. Collective over the context, whose ranks are those of `comm`.
Topology discover_topology(MPI_Comm comm, Bootstrap& everyone, const ContextOptions& settings);

}  // namespace meshard::detail
