#pragma once

#include "tools/plan/memory_rows.hpp"

namespace meshard::tools {

/// What the library's planner makes of one stage, and all memory of the stage's ranks.
struct StagePlan {
  StagePlan(const PlanRequest& request, Stage of, const FsdpOptions& options);

  Stage stage;
  detail::ModelSpec spec;
  detail::Plan plan;
  std::vector<MemoryRow> rows;
};

/// One for each stage, with as much prefetch as the budget allows. A stage that exceeds the budget
/// has a prefetch of 0.
std::vector<StagePlan> plan_stages(const PlanRequest& request, const ModelShape& model);

/// The first of those with the largest total.
const StagePlan& fullest_of(const std::vector<StagePlan>& stages);

/// By how much the stage exceeds the budget, and what would help. Nothing if it fits.
std::optional<std::string> describe_excess(const PlanRequest& request, const StagePlan& planned);

}  // namespace meshard::tools
