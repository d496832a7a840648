// What finds faults on GPUs: the check before each launch, and NVTX.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class Checked : public WithContext {
 protected:
  Checked() : WithContext({.timeout = kTimeout, .check = true}) {}
  void SetUp() override { NEEDS_RANKS(size > 1); }

  Array<float> values{context, 100, 1};
  bool is_last = rank == size - 1;
};

TEST_F(Checked, CallsThatMatchRun) {
  world.all_reduce(values.slice(0, 8), values.slice(0, 8));
  world.exchange(values.slice(0, 2), (rank + 1) % size, values.slice(50, 2),
                 (rank + size - 1) % size);
  EXPECT_EQ(values.get()[51], size);
}

TEST_F(Checked, AMismatchShowsBothSidesAndLaunchesNothing) {
  const View mine = values.slice(0, is_last ? 9 : 8);
  const auto expect_mismatch = [&] {
    EXPECT_TRUE(fails(
        ErrorCode::mismatch,
        {"group \"world\"", "call 1", "rank 0 calls all_reduce (sum) of 8 f32 (check_test.cpp:",
         "rank " + std::to_string(size - 1) + " calls all_reduce (sum) of 9 f32"},
        [&] { world.all_reduce(mine, mine); }));
  };
  EXPECT_EQ(sim::launches_of(expect_mismatch).size(), 0U);
  expect_mismatch();
}

TEST_F(Checked, RootsAreCompared) {
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"root 0", "root 1"},
                    [&] { world.broadcast(values, values, is_last ? 1 : 0); }));
}

TEST_F(Checked, MessagesAreCompared) {
  if (rank > 1) return;
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"send of 3 f32", "recv of 4 f32"}, [&] {
    rank == 0 ? world.send(values.slice(0, 3), 1) : world.recv(values.slice(0, 4), 0);
  }));
}

TEST_F(Checked, EachPairsCountsAreCompared) {
  const std::vector<std::size_t> sent(size, 1);
  std::vector<std::size_t> expected = sent;
  expected[0] = rank == 1 ? 3 : 1;
  EXPECT_TRUE(
      fails(ErrorCode::mismatch, {"rank 0 sends 1 element to rank 1, which expects 3"}, [&] {
        world.all_to_all_v(values.slice(0, size), values.slice(50, size - 1 + expected[0]), sent,
                           expected);
      }));
}

/// The ranges that this thread has told a profiler of, with brackets around each.
std::string& profile() {
  thread_local std::string text;
  return text;
}

int attach_profiler(NvtxGetExportTableFunc_t table_of) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *reinterpret_cast<nvtxRangePushA_impl_fntype*>(table[NVTX_CBID_CORE_RangePushA]) =
      [](const char* name) {
        profile() += std::string("[") + name;
        return 0;
      };
  *reinterpret_cast<nvtxRangePop_impl_fntype*>(table[NVTX_CBID_CORE_RangePop]) = [] {
    profile() += ']';
    return 0;
  };
  return 1;
}

using Nvtx = WithContext;

TEST_F(Nvtx, HasUserRangesAndCalls) {
  const Array<float> values(context, 7);
  profile().clear();
  {
    const TraceRange step(context, "step");
    world.all_reduce(values, values);
  }
  EXPECT_TRUE(profile().starts_with("[step[all_reduce group \"world\"") &&
              profile().ends_with("]]"))
      << profile();
}

}  // namespace
}  // namespace meshard::test

// NOLINTBEGIN: NVTX looks for a profiler under this name.
extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = meshard::test::attach_profiler;
}
// NOLINTEND
