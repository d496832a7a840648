// meshard-bench: starts MPI, and runs the benchmark that the first argument names.

#include "checkpoint/checkpoint.hpp"
#include "collectives/options.hpp"
#include "collectives/sweep.hpp"
#include "dot/dot.hpp"
#include "gradients/gradients.hpp"
#include "groups/groups.hpp"
#include "halo/halo.hpp"
#include "selftest/selftest.hpp"
#include "step/step.hpp"
#include "variants/variants.hpp"

namespace ms = meshard;

namespace {

void run_named(const ms::Context& context, std::string_view name, int argc, char** argv) {
  if (name == "step") {
    ms::bench::run_step_bench(context, argc - 1, argv + 1);
  } else if (name == "checkpoint") {
    ms::bench::run_checkpoint_bench(context, argc - 1, argv + 1);
  } else if (name == "gradients") {
    ms::bench::run_gradients_bench(context, argc - 1, argv + 1);
  } else if (name == "groups") {
    ms::bench::run_groups_bench(context, argc - 1, argv + 1);
  } else if (name == "halo") {
    ms::bench::run_halo_bench(context, argc - 1, argv + 1);
  } else if (name == "dot") {
    ms::bench::run_dot_bench(context, argc - 1, argv + 1);
  } else if (name == "variants") {
    ms::bench::run_variants_bench(context, argc - 1, argv + 1);
  } else if (name == "selftest") {
    ms::bench::run_selftest(context, argc - 1, argv + 1);
  } else {
    ms::bench::run_collective_bench(context, argc, argv);
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): ms::run catches what its body throws.
int main(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  // MPI is fastest at the lowest thread level.
  int level = name == "step" ? ms::bench::prepare_mpi_for_step(argc, argv) : MPI_THREAD_SINGLE;
  ms::ContextOptions options{.device = ms::bench::device_in(argc, argv)};
  if (name == "selftest") {
    level = MPI_THREAD_MULTIPLE;
    options.timeout = ms::bench::kSelftestTimeout;
  }
  MPI_Init_thread(&argc, &argv, level, &level);
  const int status = ms::run(
      argc, argv, [&](const ms::Context& context) { run_named(context, name, argc, argv); },
      options);
  MPI_Finalize();
  return status;
}
