#pragma once

#include <memory>

#include "tools/model_shape.hpp"
#include "workload.hpp"

namespace meshard::bench {

std::unique_ptr<Stepper> step_with_meshard(const Mesh& mesh, const tools::ModelShape& model,
                                           const FsdpOptions& options, Workload& workload);

/// meshard's plan and schedule, on MPI's blocking collectives. It shards over all ranks.
std::unique_ptr<Stepper> step_with_mpi(const tools::ModelShape& model, const FsdpOptions& options,
                                       Workload& workload);

}  // namespace meshard::bench
