#pragma once

#include <CLI/CLI.hpp>
#include <cstdio>

#include "core/fail.hpp"
#include "meshard/context.hpp"

namespace meshard::bench {

/// False after --help, which rank 0 has then printed.
inline bool parse_flags(CLI::App& app, int argc, char** argv, const Context& context) {
  try {
    app.parse(argc, argv);
    return true;
  } catch (const CLI::CallForHelp&) {
    if (context.rank() == 0) std::fputs(app.help().c_str(), stdout);
    return false;
  } catch (const CLI::ParseError& error) {
    detail::refuse("{}; see {} --help", error.what(), app.get_name());
  }
}

}  // namespace meshard::bench
