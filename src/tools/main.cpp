// The `meshard` command: questions that need no job, and so no mpirun.

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "core/fail.hpp"
#include "meshard/version.h"
#include "tools/checkpoint_commands.hpp"
#include "tools/export_command.hpp"
#include "tools/info_command.hpp"
#include "tools/layout_command.hpp"
#include "tools/plan_command.hpp"

namespace {

void run(int argc, char** argv) {
  CLI::App app(
      "Answers questions about this build, tensors, models and checkpoints, without mpirun.",
      "meshard");
  app.set_version_flag("--version", meshard_version());
  meshard::tools::add_info_command(app);
  meshard::tools::add_layout_command(app);
  meshard::tools::add_plan_command(app);
  meshard::tools::add_checkpoint_commands(app);
  meshard::tools::add_export_command(app);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty())
      meshard::detail::refuse("name a command; see meshard --help");
  } catch (const CLI::Success& request) {
    app.exit(request);
  } catch (const CLI::ParseError& error) {
    meshard::detail::refuse("{}; see --help", error.what());
  }
  if (std::fflush(stdout) != 0) {
    meshard::detail::fail(meshard::ErrorCode::io, "cannot write the output: {}",
                          std::strerror(errno));
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", meshard::detail::printable_lines(error.what()).c_str());
    return 1;
  }
  return 0;
}
