#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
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

/// The placements of the tested device, without those that coincide on this number of ranks. On two
/// ranks, for instance, round-robin nodes are the same as a node for each rank.
std::vector<Placement> placements();

/// The one of that name, whether or not it coincides with another.
Placement placement_named(std::string_view name);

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

/// A new context. With TEST_SHARE_CONTEXTS it is the last test's, if that has the same options and
/// has not failed: on real GPUs, starting NCCL takes far longer than most tests.
std::shared_ptr<Context> context_for_test(const ContextOptions& options);

/// Collective. For a test that needs a process without any context.
void end_shared_context();

/// A test with a context of all ranks, on the tested device.
class WithContext : public testing::Test {
  std::shared_ptr<Context> kept_context_;

 protected:
  explicit WithContext(const ContextOptions& options = {.timeout = kTimeout})
      : kept_context_(context_for_test(on_tested_device(options))) {}

  Context& context = *kept_context_;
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
