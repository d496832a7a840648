#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace meshard::bench {

/// One way to do a piece of work.
struct Runner {
  std::string name;
  std::function<void()> run;
  double microseconds = 0;  ///< The median of the slowest rank's times.
};

struct Race {
  int warm_ups = 6;
  int iterations = 20;
  /// Times that many calls in a row, five times over, and not each call after a barrier.
  bool back_to_back = false;
  /// Gives the inputs new values before each time, and counts this rank's wrong results after it.
  std::function<void()> prepare;
  std::function<std::uint64_t()> count_wrong;

  /// Collective over MPI_COMM_WORLD. The runners take turns. Throws if any gives a wrong result.
  void run(std::vector<Runner>& runners) const;
};

}  // namespace meshard::bench
