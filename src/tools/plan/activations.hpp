#pragma once

#include "tools/plan/pipeline_stages.hpp"
#include "tools/plan/request.hpp"

namespace meshard::tools {

/// An estimate, in bytes of one rank. docs/planning.md gives the method and its measured error.
struct Activations {
  std::size_t saved = 0;   ///< What forward keeps for backward, of all microbatches in flight.
  std::size_t logits = 0;  ///< At the peak, which is the start of backward.
};

/// How many microbatches the stage has run forward, but not yet backward, in a 1F1B schedule.
int microbatches_in_flight(const Stage& stage, const Batch& batch);

/// `dtype` is that of the passes. Both are 0 without a batch or a config.
Activations estimate_activations(const PlanRequest& request, const Stage& stage, DType dtype);

}  // namespace meshard::tools
