// The programs in C and Fortran.

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

std::string output_of(int ranks, const Arguments& command) {
  const Outcome outcome = launch(ranks, command, {"MESHARD_GPU_STAGING_BYTES=65536"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

TEST(C, TheExampleFitsItsWeights) { EXPECT_EQ(output_of(3, {FIT}), "loss 0.6667\n"); }

TEST(C, AnAbortWithoutAContextEndsTheJob) {
  const Outcome outcome = launch(2, {FIT}, {"MESHARD_TIMEOUT=soon"});
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.err, {"error: ", "MESHARD_TIMEOUT"}));
}

#ifdef HEAT
TEST(Fortran, TheModulePassesItsChecks) {
  for (const int ranks : {1, 2, 3, 6}) {
    const Scratch scratch;
    EXPECT_EQ(output_of(ranks, {FORTRAN_TEST, scratch.path()}), "");
  }
}

TEST(Fortran, GroupsAndRequestsPassTheirChecks) {
  EXPECT_EQ(output_of(3, {FORTRAN_REQUESTS_TEST}), "");
}

TEST(Fortran, TheExampleRestartsOnOtherRankCounts) {
  const Scratch alone;
  const Scratch shared;
  // Of 7 ranks, the last has no rows.
  int step = 0;
  for (const int ranks : {2, 7, 3}) {
    const std::string printed = output_of(ranks, {HEAT, shared.path()});
    EXPECT_TRUE(mentions(printed, {"step " + std::to_string(step += 50) + ":"}));
    EXPECT_EQ(printed, output_of(1, {HEAT, alone.path()}));
  }
  EXPECT_EQ(read_file(shared.path() / "step-150/plate/model.safetensors"),
            read_file(alone.path() / "step-150/plate/model.safetensors"));
}

TEST(Fortran, AFailureWithoutStatEndsTheJobWithOneMessage) {
  Scratch scratch;
  EXPECT_TRUE(ends_in_one_error(launch(3, {HEAT, scratch.put("file", "text")}), {"file"}));
}

TEST(Fortran, AnArrayOfAssumedSizeIsRefused) {
  const Scratch scratch;
  EXPECT_TRUE(ends_in_one_error(launch(2, {FORTRAN_TEST, scratch.path(), "assumed-size"}),
                                {"assumed size needs bounds"}));
}
#endif

#ifdef SIMULATED_FORTRAN_TEST
TEST(Fortran, TensorsAndCheckpointsWorkOnGpus) {
  const Scratch scratch;
  EXPECT_EQ(output_of(3, {SIMULATED_FORTRAN_TEST, scratch.path(), "cuda"}), "");
}

TEST(Fortran, GroupsAndRequestsWorkOnGpus) {
  EXPECT_EQ(output_of(2, {SIMULATED_FORTRAN_REQUESTS_TEST, "cuda"}), "");
}
#endif

}  // namespace
}  // namespace meshard::test
