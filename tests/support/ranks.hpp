#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <ostream>
#include <string>
#include <thread>
#include <vector>

#include "meshard/meshard.hpp"
#include "support/machine.hpp"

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

/// TEST_SEED picks other random calls, and another order of the simulator's work.
inline std::uint64_t test_seed() {
  const char* seed = std::getenv("TEST_SEED");
  return seed != nullptr ? std::stoull(seed) : 0;
}

/// The simulator would take seconds to warm up the default.
inline constexpr std::size_t kSmallStaging = std::size_t{64} * 1024;

inline std::vector<Placement> gpu_placements() {
  const auto on = [](std::vector<int> nodes, std::size_t staging = kSmallStaging) {
    return ContextOptions{
        .timeout = kTimeout, .gpu_staging_bytes = staging, .pretend_nodes = std::move(nodes)};
  };
  return {{"OneNode", {.timeout = kTimeout}},
          {"LeastStaging", on({}, 0)},
          {"NoThread", {.timeout = kTimeout, .progress = ProgressMode::caller}},
          {"RoundRobinNodes", on({0, 1}, 8192)},
          {"PairedNodes", on({0, 0, 1, 1, 2, 2})},
          {"UnevenNodes", on({0, 0, 1, 2, 1, 0}, 16384)},
          {"NodePerRank", on({0, 1, 2, 3, 4, 5})}};
}

/// Small chunks take small inputs down the chunked paths.
inline std::vector<Placement> placements() {
  if (on_gpu()) return gpu_placements();
  return {
      {"OneNode", {.timeout = kTimeout}},
      {"SmallChunks", {.timeout = kTimeout, .chunk_bytes = 640}},
      {"NoThread", {.timeout = kTimeout, .progress = ProgressMode::caller, .chunk_bytes = 4096}},
      {"NoSingleCopy", {.timeout = kTimeout, .chunk_bytes = 64, .single_copy = false}},
      {"PairedNodesWithoutSharedMemory",
       {.timeout = kTimeout,
        .chunk_bytes = 512,
        .shm_bytes = 0,
        .pretend_nodes = {0, 0, 1, 1, 2, 2}}},
      {"UnevenNodesInSmallChunks",
       {.timeout = kTimeout, .chunk_bytes = 320, .pretend_nodes = {0, 1, 1, 1, 2, 0}}},
      {"NoSharedMemory", {.timeout = kTimeout, .chunk_bytes = 2048, .shm_bytes = 0}},
      {"RoundRobinNodes", {.timeout = kTimeout, .chunk_bytes = 2048, .pretend_nodes = {0, 1}}},
      {"UnevenNodes", {.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 2, 1, 0}}},
      {"NodePerRank",
       {.timeout = kTimeout, .chunk_bytes = 1024, .pretend_nodes = {0, 1, 2, 3, 4, 5, 6}}},
  };
}

/// For the next context of this test. Each test and rank gives the simulator another seed.
inline ContextOptions on_tested_device(ContextOptions options = {.timeout = kTimeout}) {
  const std::string test = testing::UnitTest::GetInstance()->current_test_info()->name();
  reseed_machine(std::hash<std::string>()(test) + (test_seed() * 1000) + world_rank());
  options.device = tested_device();
  if (is_simulated()) {
    options.gpu_staging_bytes = std::min(options.gpu_staging_bytes, kSmallStaging);
  }
  return options;
}

/// A test with a context of all ranks, on the tested device.
class WithContext : public testing::Test {
 protected:
  explicit WithContext(const ContextOptions& options = {.timeout = kTimeout})
      : context(MPI_COMM_WORLD, on_tested_device(options)) {}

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

#define NEEDS_HOST(why) \
  if (::meshard::test::on_gpu()) GTEST_SKIP() << (why)

#define NEEDS_RANKS(condition) \
  if (!(condition)) GTEST_SKIP() << "needs " #condition
