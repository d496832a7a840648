#pragma once

#include "fsdp/plan.hpp"
#include "tools/plan/request.hpp"

namespace meshard::tools {

/// An estimate of the GPU memory that NCCL and meshard hold for rank 0's groups, with the default
/// settings: those of the mesh, of the model, and of the application's calls along tp, ep and pp.
/// It is 0 on the host. docs/planning.md gives the method.
std::size_t estimate_group_memory(const PlanRequest& request, const detail::Plan& plan);

}  // namespace meshard::tools
