#pragma once

#include <CLI/CLI.hpp>

namespace meshard::tools {

void add_info_command(CLI::App& app);

}  // namespace meshard::tools
