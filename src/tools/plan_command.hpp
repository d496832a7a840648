#pragma once

#include <CLI/CLI.hpp>

namespace meshard::tools {

/// `meshard plan`: the schedule, memory and traffic of an FSDP step.
void add_plan_command(CLI::App& app);

}  // namespace meshard::tools
