#include <gtest/gtest.h>
#include <mpi.h>

#include <algorithm>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

Outcome scenario(const std::string& name, const Arguments& settings = {}) {
  return launch(3, {SCENARIOS, name}, settings);
}

void expect_output(const Outcome& outcome, const std::string& out) {
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, out);
  EXPECT_EQ(outcome.err, "");
}

TEST(Harness, AFailureOnOneRankFailsTheRun) {
  const Outcome outcome = launch(3, {FAILS_ON_LAST_RANK, "--gtest_color=no"});
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.out, {"rank 2: ", "[  FAILED  ] Harness.FailsOnTheLastRankOnly"}));
}

TEST(Guest, WithoutMpirunTheWorldIsOne) { expect_output(execute({SCENARIOS, "sum"}), "sum 1\n"); }

TEST(Guest, EndsMpiOnlyIfItStartedIt) { expect_output(scenario("own_mpi"), "sum 6\nsum 6\n"); }

TEST(Guest, SurvivesMpiFinalize) {
  expect_output(scenario("outlive_mpi"),
                "sum 6\nafterwards: the context has ended, or MPI was finalized\n");
}

TEST(Guest, SaysWhenMpiIsNotRunning) {
  EXPECT_TRUE(mentions(execute({SCENARIOS, "before_mpi"}).out, {"call MPI_Init first"}));
}

TEST(Guest, SaysOnceThatItsThreadLevelKeepsCallsBetweenNodesFromOverlapping) {
  const std::string name = "enqueue_after_plain_init";
  expect_output(scenario(name), "");
  expect_output(scenario(name, {"MESHARD_PRETEND_NODES=0,1", "MESHARD_PROGRESS=caller"}), "");
  const std::string log = scenario(name, {"MESHARD_PRETEND_NODES=0,1"}).err;
  EXPECT_TRUE(mentions(log, {"rank 0: ", "do not overlap", "MPI_THREAD_MULTIPLE"}));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
}

TEST(Guest, AsksForTheThreadLevelThatItIsGiven) {
  expect_output(scenario("funneled"), "funneled true, timeout 600\n");
  expect_output(scenario("settings", {"MESHARD_THREAD_LEVEL=funneled", "MESHARD_TIMEOUT=off"}),
                "funneled true, timeout inf\n");
}

// An MPI's complaint would show on stderr.
TEST(MpiSetups, ItsDefaultsPrintNothing) { expect_output(scenario("long_sums"), "sums 6 6\n"); }

#ifdef OPEN_MPI
TEST(MpiSetups, OneWithoutSharedWindowsWorks) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "UCX's memory hooks crash ThreadSanitizer when any thread ends";
#endif
  expect_output(scenario("long_sums", {"OMPI_MCA_osc=ucx"}), "sums 6 6\n");
}

// Every rank is then process 1, so a peer's process id names the rank itself.
TEST(MpiSetups, RanksInPidNamespacesOfTheirOwnWork) {
  const Arguments apart = {"unshare", "--pid", "--fork", "--mount-proc"};
  if (execute(apart + Arguments{"true"}).status != 0) GTEST_SKIP() << "needs root";
  const Outcome outcome =
      launch(3, apart + Arguments{SCENARIOS, "long_sums"},
             {"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "sums 6 6\n");
}
#endif

TEST(OneError, ForAContextThatOneRankFails) {
  EXPECT_TRUE(ends_in_one_error(scenario("fail_on_one_rank"), {"the user's own error"}));
}

TEST(OneError, WhileAnotherRankIsStillMakingTheContext) {
  EXPECT_TRUE(ends_in_one_error(launch(2, {SLOW_START_JOB}), {"error: rank 1: the input is bad"}));
}

TEST(OneError, ForABadSetting) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("sum", {"MESHARD_TIMEOUT=soon"}), {"MESHARD_TIMEOUT", "soon"}));
}

TEST(Settings, OneThatIsUnknownIsReportedOnce) {
  const Outcome outcome = scenario("sum", {"MESHARD_TURBO=1"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(
      outcome.err,
      "meshard: rank 0: MESHARD_TURBO is set, but is no setting; `meshard info` lists them\n");
}

TEST(OneError, LeavesEachRanksRecordAndTrace) {
  const Scratch scratch;
  const std::string folder = scratch.path();
  EXPECT_TRUE(ends_in_one_error(
      scenario("absent_from_a_stream", {"MESHARD_TIMEOUT=2", "MESHARD_FLIGHT_RECORD=" + folder,
                                        "MESHARD_TRACE=" + folder + "/trace.json"}),
      {"rank 2 (host "}));
  EXPECT_TRUE(mentions(read_file(folder + "/rank-0.txt"), {"failed  call 1 on group \"world\""}));
  EXPECT_TRUE(mentions(read_file(folder + "/rank-2.txt"), {"operations of rank 2 (host "}));
  EXPECT_TRUE(mentions(read_file(folder + "/trace.rank-0.json"), {"all_reduce"}));
}

TEST(OneError, ForAWrongCountOnAllRanks) {
  EXPECT_TRUE(ends_in_one_error(scenario("wrong_count_everywhere"),
                                {"all_gather", "holds 20 elements, but 3 x 7 = 21 are needed"}));
}

TEST(OneError, WhenUnwindingFreesABufferBeforeItsStream) {
  EXPECT_TRUE(ends_in_one_error(scenario("wrong_count_with_work_in_flight"), {"3 x 7 = 21"}));
}

TEST(OneError, WhileOtherRanksSitInMpi) {
  EXPECT_TRUE(ends_in_one_error(scenario("throw_while_others_sit_in_mpi"),
                                {"rank 1: the user's own error"}));
}

TEST(OneError, ForEnqueuedWorkThatNobodyWaitedFor) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("unheard_mismatch_on_a_stream"), {"stream \"side\"", "disagree"}));
}

TEST(OneError, ForCallsThatOnlySendAndAreTheLast) {
  EXPECT_TRUE(ends_in_one_error(scenario("each_its_own_root"), {"disagree on call 1", "root 0"}));
  EXPECT_TRUE(ends_in_one_error(scenario("broadcast_to_no_one"), {"ranks 0 and 1 made different"}));
  EXPECT_TRUE(ends_in_one_error(scenario("send_what_no_one_receives"), {"was not received"}));
}

#ifdef SIMULATED_SCENARIOS
Outcome on_gpus(const std::string& name) {
  return launch(3, {SIMULATED_SCENARIOS, name}, {"MESHARD_GPU_STAGING_BYTES=65536"});
}

TEST(OneError, OnGpusIsTheCauseAndNotNcclsEcho) {
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_TRUE(ends_in_one_error(on_gpus("throw_with_work_on_the_device"),
                                  {"rank 2: the user's own error"}));
  }
  EXPECT_TRUE(ends_in_one_error(on_gpus("throw_in_a_pass"), {"rank 2: the user's own error"}));
}

TEST(OneError, OnGpusForCallsThatNcclCannotTellApart) {
  EXPECT_TRUE(ends_in_one_error(on_gpus("different_ops_on_the_device"),
                                {"disagree on call 1", "all_reduce (avg)", "group \"world\""}));
  EXPECT_TRUE(
      ends_in_one_error(on_gpus("send_bytes_for_bools"), {"send of 8 u8", "recv of 8 bool"}));
}
#endif

TEST(Deadlines, BoundSetUpAndTeardown) {
  const Arguments brief = {"MESHARD_TIMEOUT=2"};
  const std::string late = "did not arrive within 2 s; it is outside meshard";
  EXPECT_TRUE(ends_in_one_error(scenario("absent_from_a_mesh", brief),
                                {"making a mesh", "rank 2 (host ", late}));
  EXPECT_TRUE(ends_in_one_error(scenario("absent_from_a_group", brief), {"group \"a+b\"", late}));
  EXPECT_TRUE(
      ends_in_one_error(scenario("absent_from_the_end", brief), {"ending the context", late}));
}

TEST(Deadlines, ARetryFailsAgainInsteadOfHanging) {
  const Outcome group = scenario("retry_a_group", {"MESHARD_TIMEOUT=2"});
  EXPECT_TRUE(ends_in_one_error(group, {"making a group on group \"a+b\""}));
  EXPECT_EQ(lines_starting(group.out, "making a group").size(), 2U);
  EXPECT_TRUE(ends_in_one_error(scenario("retry_a_context", {"MESHARD_TIMEOUT=2"}),
                                {"timed out on this communicator before"}));
}

TEST(Deadlines, OneThatWasHandledLetsTheJobEndInGoodOrder) {
  const Outcome outcome = scenario("survive_a_timeout", {"MESHARD_TIMEOUT=2"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"allocate on group \"world\"", "ranks 1-2 (host "}));
}

TEST(Deadlines, TheReportFollowsWhoWaitsForWhom) {
  const auto on_four = [](const char* name) {
    return launch(4, {SCENARIOS, name}, {"MESHARD_TIMEOUT=2"});
  };
  EXPECT_TRUE(
      ends_in_one_error(on_four("deadlock_beside_a_busy_rank"), {"ranks 2-3 wait for each other"}));
  EXPECT_TRUE(
      ends_in_one_error(on_four("wait_for_one_who_waits"), {"the likely cause: rank 3 (host "}));
}

TEST(Deadlines, OfALoadKeepTheRecordAndTheVerdict) {
  const Outcome outcome = scenario("absent_from_a_load", {"MESHARD_TIMEOUT=2"});
  EXPECT_TRUE(ends_in_one_error(outcome, {"rank 2 (host ", "the state was not touched"}));
  EXPECT_TRUE(mentions(outcome.out, {"operations of rank 0"}));
}

// With the default deadline, these would outlast their launch.
TEST(AfterAFailure, NoOneWaitsForTheDeadline) {
  EXPECT_TRUE(ends_in_one_error(scenario("clip_refused_on_one_rank"),
                                {"rank 2 (host ", "was refused", "max_norm is -1"}));
  EXPECT_TRUE(ends_in_one_error(scenario("destroy_a_busy_model_after_a_failure"), {"of 9 f32"}));
  EXPECT_TRUE(mentions(scenario("leave_after_a_failure").out,
                       {"has ended its context after an error", "the ranks disagree"}));
}

// Above 32 ranks, a rank sends its notice to only a few others. Each rank is a node here, so that
// none learns of the refusal through shared memory.
TEST(AfterAFailure, AllRanksOfALargeGroupHearOfIt) {
  constexpr int kRanks = 33;
  std::string nodes = "MESHARD_PRETEND_NODES=0";
  for (int rank = 1; rank < kRanks; ++rank) nodes += "," + std::to_string(rank);
  const Outcome outcome = launch(kRanks, {SCENARIOS, "hear_of_a_refusal"}, {nodes});
  EXPECT_TRUE(mentions(outcome.err, {"33 ranks know the cause"}));
}

// Without a thread that listens, only the polls themselves can bring the news.
TEST(AfterAFailure, ARankThatOnlyPollsHearsOfIt) {
  Arguments programs = {SCENARIOS};
#ifdef SIMULATED_SCENARIOS
  programs.emplace_back(SIMULATED_SCENARIOS);
#endif
  for (const std::string& program : programs) {
    const Outcome outcome = launch(2, {program, "poll_for_one_who_was_refused"},
                                   {"MESHARD_PROGRESS=caller", "MESHARD_GPU_STAGING_BYTES=65536"});
    EXPECT_TRUE(ends_in_one_error(outcome, {"rank 1 (host ", "was refused", "holds 7"})) << program;
  }
}

TEST(AfterAFailure, MpiFinalizeReturns) {
  const Outcome outcome = scenario("finalize_after_failures");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, "finalized\n");
  EXPECT_TRUE(mentions(outcome.err, {"the context ends after an error", "the ranks disagree"}));
}

TEST(OneError, ForPassesNamesBothUnitsAndLines) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("passes_in_another_order"),
                        {"for unit \"a\" (scenarios.cpp:", "for unit \"b\" (scenarios.cpp:"}));
}

/// The parameter is MESHARD_PRETEND_NODES.
TEST(DirectBuffers, ThatMpiCannotGiveBackEndTheJobEvenIfTheProgramWouldGoOn) {
  for (const char* call : {"all_gather", "send"}) {
    const Outcome outcome = launch(2, {DIRECT_BUFFERS_JOB, "stops", call}, {"MESHARD_TIMEOUT=1"});
    EXPECT_TRUE(ends_in_one_error(outcome, {call, "within 1 s", "stopped in mid-transfer"}));
    EXPECT_EQ(lines_starting(outcome.out, "rank ").size(), 0U);
  }
}

TEST(DirectBuffers, OfARankThatHasGivenUpAreNotUsedByALateOne) {
  for (const char* call : {"all_gather", "send", "recv"}) {
    const Outcome outcome =
        launch(2, {DIRECT_BUFFERS_JOB, "comes_late", call}, {"MESHARD_TIMEOUT=1"});
    EXPECT_TRUE(mentions(outcome.out, {"rank 0 has an error", "rank 1 has an error"})) << call;
    EXPECT_EQ(outcome.err.find("mid-transfer"), std::string::npos) << outcome.err;
  }
}

TEST(DirectBuffers, OfEnqueuedCallsMayBeFreedByAnException) {
  EXPECT_TRUE(ends_in_one_error(launch(2, {DIRECT_BUFFERS_JOB, "throws", "all_reduce"}),
                                {"rank 1: the user's own error"}));
}

class OnNodes : public testing::TestWithParam<const char*> {
 protected:
  Arguments nodes = {std::string("MESHARD_PRETEND_NODES=") + GetParam()};
};

TEST_P(OnNodes, OneRanksRefusedCallEndsTheJob) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("overlap_on_one_rank", nodes), {"rank 2: all_reduce", "overlap"}));
}

TEST_P(OnNodes, DifferentCountsAreReportedOnce) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("different_counts", nodes), {"of 8 f32", "rank 2", "of 9 f32"}));
}

TEST_P(OnNodes, AnExceptionInAPassIsTheErrorShown) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("throw_in_a_pass", nodes), {"rank 2: the user's own error"}));
}

TEST_P(OnNodes, ADeadlineNamesTheAbsentRankAndTheStream) {
  EXPECT_TRUE(
      ends_in_one_error(scenario("absent_from_a_stream", nodes + Arguments{"MESHARD_TIMEOUT=2"}),
                        {"stream \"side\"", "rank 2 (host ", "did not arrive at call 1 within 2"}));
}

TEST_P(OnNodes, ARecvHasADeadline) {
  EXPECT_TRUE(ends_in_one_error(
      scenario("receive_what_no_one_sends", nodes + Arguments{"MESHARD_TIMEOUT=1"}),
      {"recv on group", "rank 1 (host ", "did not make the matching call within 1 s"}));
}

INSTANTIATE_TEST_SUITE_P(Jobs, OnNodes, testing::Values("0", "0,1"));

}  // namespace
}  // namespace meshard::test
