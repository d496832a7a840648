// crashing-save FOLDER now|later|unawaited RANK OPERATIONS
// Checks what the last run left, and then replaces version 1 by 2, during which the rank is killed.

#include <cstdio>

#include "checkpoint/disk_faults.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

void save_and_crash(const Context& context, const Names& arguments) {
  const Series series(arguments.at(0));
  const Versioned model(context);
  if (series.newest(context.world())) {
    const double found = model.load_from(series.path_of(0));
    if (context.rank() == 0) std::printf("found %g\n", found);
  }
  series.save(model.at(1), 0);
  if (context.rank() == 0) std::printf("entries %zu\n", detail::list_folder(arguments[0]).size());
  std::fflush(stdout);
  context.world().barrier();

  const std::string& mode = arguments.at(1);
  if (context.rank() == std::stoi(arguments.at(2))) {
    arm_fault(std::stoi(arguments.at(3)), mode == "unawaited" ? ENOSPC : kKill);
  }
  if (mode == "now") {
    series.save(model.at(2), 0, {.block_bytes = 256});
  } else {
    series.save_async(model.at(2), 0, {.block_bytes = 256});
  }
}

}  // namespace
}  // namespace meshard::test

// NOLINTNEXTLINE(bugprone-exception-escape): meshard::run catches what its body throws.
int main(int argc, char** argv) {
  return meshard::run(argc, argv, [&](const meshard::Context& context) {
    meshard::test::save_and_crash(context, {argv + 1, argv + argc});
  });
}
