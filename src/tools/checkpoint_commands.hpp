#pragma once

#include <CLI/CLI.hpp>

namespace meshard::tools {

/// `meshard inspect` and `meshard verify`.
void add_checkpoint_commands(CLI::App& app);

}  // namespace meshard::tools
