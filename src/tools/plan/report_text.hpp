#pragma once

#include <string>

#include "tools/plan/report.hpp"

// The text is made from the JSON alone, so it can say nothing that --json lacks.

namespace meshard::tools {

std::string describe_plan(const PlanReport& report);

/// Only the total of each stage, and the memory of the fullest.
std::string describe_memory(const PlanReport& report);

}  // namespace meshard::tools
