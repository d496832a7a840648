// meshard-bench: starts MPI, and runs the benchmark that the first argument names.

#include "collectives/options.hpp"
#include "collectives/sweep.hpp"
#include "step/step.hpp"

int main(int argc, char** argv) {
  namespace ms = meshard;
  const bool is_step = argc > 1 && std::string_view(argv[1]) == "step";
  // MPI is fastest at the lowest thread level.
  int level = is_step ? ms::bench::prepare_mpi_for_step(argc, argv) : MPI_THREAD_SINGLE;
  MPI_Init_thread(&argc, &argv, level, &level);
  const auto bench = [&](const ms::Context& context) {
    is_step ? ms::bench::run_step_bench(context, argc - 1, argv + 1)
            : ms::bench::run_collective_bench(context, argc, argv);
  };
  const int status = ms::run(
      argc, argv, bench, {.device = ms::bench::device_in(argc, argv), .log = ms::LogLevel::warn});
  MPI_Finalize();
  return status;
}
