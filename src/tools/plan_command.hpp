#pragma once

#include <CLI/CLI.hpp>

namespace meshard::tools {

/// `meshard plan`: who holds what of a tensor, and what a redistribution would move.
void add_plan_command(CLI::App& app);

}  // namespace meshard::tools
