#pragma once

#include <CLI/CLI.hpp>

namespace meshard::tools {

/// `meshard export`.
void add_export_command(CLI::App& app);

}  // namespace meshard::tools
