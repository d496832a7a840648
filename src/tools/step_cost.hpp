#pragma once

#include <vector>

#include "fsdp/plan.hpp"
#include "meshard/device.hpp"

namespace meshard::tools {

/// One thing that a step does, for one unit.
struct StepEvent {
  enum class Kind : std::uint8_t { gather, forward, backward, reduce_scatter, all_reduce };

  Kind kind;
  int unit;
  int slot = 0;            ///< Of a gather.
  bool from_node = false;  ///< Whether a gather reads the node shards.
};

/// A forward and a backward through all units, as the scheduler issues them.
std::vector<StepEvent> schedule_of_step(const detail::ModelSpec& spec, const detail::Plan& plan);

/// Bytes that a rank receives, or reads from another rank of its node.
struct Traffic {
  double inside_nodes = 0;
  double between_nodes = 0;
};

/// The mean over the ranks of the first rank's groups, where nodes hold consecutive ranks.
Traffic traffic_of(const StepEvent& event, const detail::ModelSpec& spec, const detail::Plan& plan,
                   int ranks_per_node, Device device);

}  // namespace meshard::tools
