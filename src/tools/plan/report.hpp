#pragma once

#include <nlohmann/json.hpp>

#include "tools/plan/stage_plan.hpp"

namespace meshard::tools {

using PlanReport = nlohmann::ordered_json;

/// All that `meshard plan` answers, as --json prints it. The memory, traffic and schedule at its
/// top are those of the fullest stage.
PlanReport report_of(const PlanRequest& request, const ModelShape& model,
                     const std::vector<StagePlan>& stages);

}  // namespace meshard::tools
