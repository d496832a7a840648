#pragma once

#include <CLI/CLI.hpp>

#include "facts.hpp"
#include "race.hpp"

// The flags and the report of a benchmark whose results are one table of races.

namespace meshard::bench {

inline void add_race_flags(CLI::App& app, Race& race, std::string& json) {
  app.add_option("-n,--iters", race.iterations, "Timed calls for each row [20]")
      ->check(CLI::Range(1, 1000000));
  app.add_option("-w,--warmup_iters", race.warm_ups, "Calls before those [6]")
      ->check(CLI::Range(0, 1000000));
  app.add_flag("--back-to-back", race.back_to_back,
               "Time -n calls in a row, and not each after a barrier");
  app.add_option("--json", json, "Also write the results to this file");
}

/// Collective. Rank 0 prints the report's "results", and the geometric mean and the least of each
/// column whose name starts with "vs_". It writes the report to the path, unless that is empty.
void finish_table(const Context& context, Json report, const std::string& path);

}  // namespace meshard::bench
