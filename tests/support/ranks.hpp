#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <ostream>
#include <string>
#include <thread>
#include <vector>

#include "meshard/meshard.hpp"

namespace meshard::test {

inline int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

inline int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

inline bool has_thread_multiple() {
  int level = 0;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

/// Lets the other ranks run ahead. No test's verdict depends on how long it takes.
inline void fall_behind() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

/// A broken test then fails within a minute, instead of ten.
inline constexpr std::chrono::seconds kTimeout{60};

/// One way to place and connect the ranks.
struct Placement {
  std::string name;
  ContextOptions options;

  friend std::ostream& operator<<(std::ostream& out, const Placement& placement) {
    return out << placement.name;
  }
};

/// Small chunks take small inputs down the chunked paths.
inline std::vector<Placement> placements() {
  return {
      {"OneNode", {.timeout = kTimeout}},
      {"SmallChunks", {.timeout = kTimeout, .chunk_bytes = 640}},
      {"NoThread", {.timeout = kTimeout, .progress = ProgressMode::caller, .chunk_bytes = 4096}},
      {"NoSharedMemory", {.timeout = kTimeout, .chunk_bytes = 2048, .shm_bytes = 0}},
      {"RoundRobinNodes", {.timeout = kTimeout, .chunk_bytes = 2048, .pretend_nodes = {0, 1}}},
      {"UnevenNodes", {.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 2, 1, 0}}},
      {"NodePerRank",
       {.timeout = kTimeout, .chunk_bytes = 1024, .pretend_nodes = {0, 1, 2, 3, 4, 5}}},
  };
}

/// A test with a context of all ranks.
class WithContext : public testing::Test {
 protected:
  explicit WithContext(const ContextOptions& options = {.timeout = kTimeout})
      : context(MPI_COMM_WORLD, options) {}

  Context context;
  Group world = context.world();
  int rank = context.rank();
  int size = context.size();
};

/// The same, run once for each placement.
class Placed : public testing::WithParamInterface<Placement>, public WithContext {
 protected:
  Placed() : WithContext(GetParam().options) {}
};

}  // namespace meshard::test

#define RUN_IN_ALL_PLACEMENTS(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::meshard::test::placements()), \
                           testing::PrintToStringParamName())

#define NEEDS_RANKS(condition) \
  if (!(condition)) GTEST_SKIP() << "needs " #condition
