#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layout/mesh_shape.hpp"
#include "meshard/device.hpp"
#include "meshard/fsdp_options.hpp"

namespace meshard::tools {

/// What one rank runs forward at a time.
struct Batch {
  int sequences = 1;
  int length = 1;  ///< Tokens in a sequence.
  int microbatches = 1;
  bool recomputes = false;
};

/// The flags of `meshard plan`, parsed and checked.
struct PlanRequest {
  std::string model;
  detail::MeshShape mesh;
  std::vector<Axis> stage_axes;  ///< The mesh without pp.
  FsdpOptions options{};         ///< Of a model on those axes. It has no memory_budget.
  int ranks_per_node = 8;
  Device device = Device::cuda;
  std::string optimizer{};
  std::optional<std::size_t> budget{};
  std::optional<Batch> batch{};
};

}  // namespace meshard::tools
