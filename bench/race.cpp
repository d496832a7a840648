#include "race.hpp"

#include <mpi.h>

#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "facts.hpp"

namespace meshard::bench {

void Race::run(std::vector<Runner>& runners) const {
  const int timed = back_to_back ? 5 : iterations;
  std::vector<std::vector<double>> times(runners.size());
  for (int turn = -warm_ups; turn < timed; ++turn) {
    const int calls = back_to_back && turn >= 0 ? iterations : 1;
    for (std::size_t index = 0; index < runners.size(); ++index) {
      prepare();
      // The ranks leave the second closer together, since they come to it together.
      MPI_Barrier(MPI_COMM_WORLD);
      MPI_Barrier(MPI_COMM_WORLD);
      const detail::Clock::time_point start = detail::Clock::now();
      for (int call = 0; call < calls; ++call) runners[index].run();
      const std::chrono::duration<double, std::micro> taken = detail::Clock::now() - start;
      // Not by the library that is being checked. This also keeps a rank that is done from taking
      // a core from one that is still timed.
      double slowest = taken.count() / calls;
      MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
      if (turn >= 0) times[index].push_back(slowest);
      std::uint64_t wrong = count_wrong();
      MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
      if (wrong > 0)
        detail::fail(ErrorCode::mismatch, "{} gave {} wrong values", runners[index].name, wrong);
    }
  }
  for (std::size_t index = 0; index < runners.size(); ++index)
    runners[index].microseconds = median_of(times[index]);
}

}  // namespace meshard::bench
