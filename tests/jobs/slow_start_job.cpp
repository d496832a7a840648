// A job whose rank 1 throws at once, while rank 0 is still making the context.

#include <mpi.h>

#include <chrono>
#include <stdexcept>

#include "meshard/meshard.hpp"

// Hides each completion from rank 0 for a while, as a slow network would.
// NOLINTNEXTLINE(readability-identifier-naming): MPI's profiling interface.
extern "C" int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last_completion;
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank != 0 || *request == MPI_REQUEST_NULL) return PMPI_Test(request, flag, status);
  *flag = 0;
  if (Clock::now() - last_completion < std::chrono::milliseconds(10)) return MPI_SUCCESS;
  const int result = PMPI_Test(request, flag, status);
  if (*flag != 0) last_completion = Clock::now();
  return result;
}

int main(int argc, char** argv) {
  return meshard::run(argc, argv, [](const meshard::Context& context) {
    if (context.rank() == 1) throw std::runtime_error("the input is bad");
    context.world().barrier();
  });
}
