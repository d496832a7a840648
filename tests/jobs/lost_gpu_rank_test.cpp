// A lost rank ends a GPU job, while the other ranks wait in cudaStreamSynchronize.

#include <future>
#include <map>

#include "support/errors.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

TEST(LostGpuRank, EndsTheJobWithItsName) {
  const Arguments unabortable = {"MESHARD_GPU_WINDOWS=on", "TEST_SIMULATED_NCCL=22809"};
  // Side by side, since they mostly sleep.
  std::map<std::string, std::future<Outcome>> jobs;
  const auto start = [&](const char* name, const char* behaviour, const Arguments& settings = {},
                         int ranks = 3) {
    jobs[name] = std::async(std::launch::async, [=] {
      return launch(ranks, {LOST_GPU_RANK_JOB, behaviour},
                    settings + Arguments{"MESHARD_TIMEOUT=3"});
    });
  };
  start("old NCCL", "wait-in-cuda", {"TEST_SIMULATED_NCCL=22809"});
  start("new NCCL", "wait-in-cuda", {"TEST_SIMULATED_NCCL=23207"});
  start("full queue", "fill-the-queue");
  start("barrier", "sum-in-order", {"MESHARD_GPU_PEERS=on"});
  start("graph", "launch-a-graph");
  start("graph with a barrier", "launch-a-graph-in-order", {"MESHARD_GPU_PEERS=on"});
  start("stuck abort", "wait-in-cuda", unabortable);
  start("stuck abort without MPI", "plain-init", unabortable);
  start("stuck call", "stay-in-nccl", {"TEST_SIMULATED_NCCL=22809"});
  start("unread error", "wait-in-mpi");
  // A third rank, blocked as well, would rightly be reported too.
  start("blocked watchdog", "block-the-watchdog", {}, 2);
  start("patient group", "block-the-watchdog-of-a-patient-group", {}, 2);

  const std::string named = "rank 2 (host ";
  const std::string absent = "did not arrive at call 2";
  const std::string ends = " within 5 s, so meshard ends the process";
  for (const char* name :
       {"old NCCL", "new NCCL", "full queue", "barrier", "graph", "graph with a barrier"}) {
    const Outcome outcome = jobs[name].get();
    EXPECT_TRUE(ends_in_one_error(outcome, {named, absent, "lost_gpu_rank_job.cpp:"})) << name;
    EXPECT_EQ(outcome.err.find(ends), std::string::npos) << outcome.err;
  }
  for (const auto& [name, complaint] :
       {std::pair{"stuck abort", "NCCL's abort did not finish"},
        {"stuck call", "NCCL's abort did not finish"},
        {"unread error", "no call of meshard's received this error"}}) {
    EXPECT_TRUE(ends_in_one_error(jobs[name].get(), {named, absent, complaint + ends})) << name;
  }
  EXPECT_TRUE(
      ends_in_one_error(jobs["blocked watchdog"].get(),
                        {"rank 1 (host ", absent, "a call of CUDA or NCCL did not return" + ends}));
  const Outcome patient = jobs["patient group"].get();
  EXPECT_EQ(patient.out, "outlived the context's timeout\n");
  EXPECT_TRUE(ends_in_one_error(patient, {"rank 1 (host ", "did not return within 12 s"}));
  // No thread but the blocked one may call MPI, so each rank reports what it knows itself.
  const Outcome alone = jobs["stuck abort without MPI"].get();
  EXPECT_EQ(alone.status, 1);
  EXPECT_TRUE(
      mentions(alone.err, {"call 2, all_reduce (sum) of 1024 f32, did not finish on the GPU",
                           "NCCL's abort did not finish" + ends, "The last operations"}));
}

}  // namespace
}  // namespace meshard::test
