// Runs meshard-bench as a user does. No test looks at how long anything takes.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

using Json = nlohmann::json;

struct Operation {
  std::string name;
  double bus_factor;  ///< On three ranks.
};

std::vector<Operation> operations() {
  const double sliced = 2.0 / 3;
  return {{"all_reduce", 2 * sliced},
          {"reduce", 1},
          {"reduce_scatter", sliced},
          {"reduce_scatter_v", sliced},
          {"scan", 1},
          {"exclusive_scan", 1},
          {"gather_v", sliced},
          {"scatter_v", sliced},
          {"all_gather", sliced},
          {"all_gather_v", sliced},
          {"gather", sliced},
          {"broadcast", 1},
          {"scatter", sliced},
          {"all_to_all", sliced},
          {"all_to_all_v", sliced},
          {"send", 1},
          {"exchange", 1}};
}

class Bench : public testing::Test {
 protected:
  /// Three ranks, at 12, 768 and 49152 bytes.
  Json run(const Arguments& command, const Arguments& settings = {}) {
    outcome = launch(3,
                     command + Arguments{"-b", "12", "-e", "48K", "-f", "64", "-n", "2", "-w", "1",
                                         "--json", file},
                     settings);
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_TRUE(mentions(outcome.out, {"Out of bounds values : 0 OK"}));
    return Json::parse(read_file(file));
  }

  static testing::AssertionResult refuses(const Arguments& flags,
                                          std::initializer_list<std::string> parts) {
    return ends_in_one_error(launch(2, Arguments{BENCH} + flags), parts);
  }

  /// All ranks take the slower path to right results, and one says so.
  static void expect_one_warning(const Outcome& slower, const std::string& cause) {
    EXPECT_EQ(slower.status, 0) << slower.err;
    const std::vector<std::string> log = lines_starting(slower.err, "meshard: ");
    ASSERT_EQ(log.size(), 1U) << slower.err;
    EXPECT_TRUE(mentions(log[0], {"slower path", cause}));
  }

  Scratch folder;
  std::string file = folder.path() / "a \"result\".json";
  Outcome outcome;
};

TEST_F(Bench, EveryOperationAgreesWithMpiAndFollowsTheFormulas) {
  for (const Operation& operation : operations()) {
    SCOPED_TRACE(operation.name);
    const Json results = run({BENCH, operation.name, "--compare", "mpi", "-r", "1"})["results"];
    ASSERT_EQ(results.size(), 3U);
    const Json& last = results[2];
    EXPECT_EQ(last["bytes"], 49152);
    EXPECT_EQ(last["wrong"], 0);
    EXPECT_TRUE(last["mpi_time_us"].is_number());
    EXPECT_DOUBLE_EQ(last["busbw"], 49.152 / last["time_us"].get<double>() * operation.bus_factor);
  }
  EXPECT_TRUE(
      mentions(outcome.out, {"size", "count", "redop", "algbw", "busbw", "#wrong", "in-place"}));
  EXPECT_EQ(run({BENCH, "barrier", "--compare", "mpi"})["results"].size(), 1U);
}

TEST_F(Bench, RedistributesAsMpisSubarraysDo) {
  for (const char* dtype : {"f32", "bf16", "f64"}) {
    const Json json = run({BENCH, "redistribute", "--compare", "mpi", "--out-dtype", dtype});
    EXPECT_EQ(json["operation"], "redistribute");
    EXPECT_TRUE(json["results"].back()["mpi_time_us"].is_number());
  }
  // Three by three tiles of 32 x 42 elements.
  EXPECT_EQ(run({BENCH, "redistribute", "--buffers", "library"})["results"].back()["bytes"], 48384);
#ifdef SIMULATED_BENCH
  run({SIMULATED_BENCH, "redistribute", "--device", "cuda"}, {"MESHARD_GPU_STAGING_BYTES=65536"});
#endif
}

TEST_F(Bench, TakesDTypesOpsAndBuffers) {
  const Json json = run({BENCH, "reduce_scatter", "-d", "bfloat16", "--out-dtype", "f32", "-o",
                         "avg", "--buffers", "library", "--compare", "mpi"});
  EXPECT_EQ(json["results"][0]["bytes"], 12);
  EXPECT_EQ(json["machine"]["ranks"], 3);
  EXPECT_TRUE(mentions(json["versions"]["mpi"].get<std::string>(), {"MPI"}));
  const Arguments nodes = {"MESHARD_PRETEND_NODES=0,1,1", "MESHARD_NOTE=\"\\\xFF"};
  for (const Arguments& flags :
       std::vector<Arguments>{{"allgather", "--out-dtype", "bf16"},
                              {"bcast", "-d", "half", "--out-dtype", "double"},
                              {"alltoall", "-d", "f8_e4m3"},
                              {"all_reduce", "-d", "int8", "-o", "prod"},
                              {"reduce", "-d", "c64", "-o", "avg"},
                              {"all_reduce", "-d", "f16", "-o", "max"}}) {
    EXPECT_EQ(run(Arguments{BENCH, "--compare", "mpi"} + flags, nodes)["machine"]["nodes"], 2);
  }
  EXPECT_TRUE(run({BENCH, "all_reduce"})["results"][0]["mpi_time_us"].is_null());
}

#ifdef SIMULATED_BENCH
TEST_F(Bench, AgreesWithNcclOnGpus) {
  const Arguments command = {SIMULATED_BENCH, "--device", "cuda", "--compare", "nccl"};
  const Arguments settings = {"MESHARD_GPU_STAGING_BYTES=65536"};
  for (const Operation& operation : operations()) {
    const Json json = run(command + Arguments{operation.name, "--buffers", "library"}, settings);
    const bool lacks_peer = operation.name.ends_with("scan") ||
                            operation.name.ends_with("scatter_v") || operation.name == "gather_v";
    EXPECT_EQ(json["results"][2]["nccl_time_us"].is_null(), lacks_peer) << operation.name;
  }
  run(command + Arguments{"reduce_scatter", "-d", "bf16", "--out-dtype", "f32", "-o", "avg"},
      settings);
}

TEST_F(Bench, ShowsWhatNcclsTwoWaysToAddGradientsCost) {
  outcome = launch(3,
                   {SIMULATED_BENCH, "gradients", "--device", "cuda", "-b", "6K", "-e", "60K", "-n",
                    "1", "--json", file},
                   {"MESHARD_GPU_STAGING_BYTES=65536", "MESHARD_GPU_PEERS=on"});
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  const Json results = Json::parse(read_file(file))["results"];
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(results[1]["bytes"], 61440);
  const Json& ways = results[1]["ways"];
  EXPECT_EQ(ways[1]["name"], "nccl f32");
  EXPECT_EQ(ways[2]["name"], "nccl bf16");
  EXPECT_LT(ways[0]["error"], 1e-7);
  EXPECT_LT(ways[1]["error"], 1e-7);
  EXPECT_GT(ways[2]["error"], 1e-3);
}

TEST_F(Bench, TimesOnlyTheHostsPartOfACallAndStillChecksIt) {
  const Json json =
      run({SIMULATED_BENCH, "all_reduce", "--device", "cuda", "--compare", "nccl", "--host-time"},
          {"MESHARD_GPU_STAGING_BYTES=65536"});
  EXPECT_EQ(json["host_time"], true);
  EXPECT_TRUE(mentions(outcome.out, {"what it takes to enqueue"}));
}

TEST_F(Bench, GivesNcclTheRegistrationThatMeshardHas) {
  const Arguments command = {SIMULATED_BENCH, "--device",  "cuda",    "--compare",
                             "nccl",          "--buffers", "library", "--back-to-back"};
  for (const auto& [windows, call] :
       {std::pair{"on", "ncclCommWindowRegister"}, {"off", "ncclCommRegister"}}) {
    for (const char* operation : {"all_reduce", "all_gather", "reduce_scatter"}) {
      run(command + Arguments{operation}, {"MESHARD_GPU_STAGING_BYTES=65536", "TEST_LOG_NCCL=1",
                                           std::string("MESHARD_GPU_WINDOWS=") + windows});
      // meshard makes two communicators before the peer makes its own.
      for (const std::string owner : {"communicator 0", "communicator 2"}) {
        const std::vector<std::string> lines = lines_starting(outcome.out, "NCCL, " + owner);
        ASSERT_FALSE(lines.empty());
        EXPECT_TRUE(mentions(lines.back(), {std::string("from ") + call + " to " + call}));
      }
    }
  }
}
#endif

TEST_F(Bench, AddsGradientsBesideMpiOnTheHost) {
  outcome = launch(3, {BENCH, "gradients", "-b", "60K", "-e", "60K", "-n", "1"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"61440  meshard", "61440  mpi f32"}));
  EXPECT_TRUE(refuses({"gradients", "-b", "2"}, {"do not give each rank an element"}));
  EXPECT_TRUE(refuses({"all_reduce", "--host-time"}, {"--host-time needs --device cuda"}));
}

TEST_F(Bench, TimesCallsBackToBackAndStillChecksThem) {
  for (const char* operation : {"all_reduce", "reduce", "broadcast", "exchange"}) {
    const Json json = run({BENCH, operation, "--back-to-back", "--compare", "mpi"});
    EXPECT_EQ(json["back_to_back"], true);
    EXPECT_TRUE(json["results"][2]["mpi_time_us"].is_number());
    EXPECT_TRUE(mentions(outcome.out, {"5 runs, each the mean of 2 calls back to back"}));
  }
}

TEST_F(Bench, SaysWhatIsWrongWithItsFlags) {
  EXPECT_TRUE(refuses({}, {"OP", "--help"}));
  EXPECT_TRUE(
      refuses({"all_reduse"}, {"\"all_reduse\" is not an operation", "all_reduce, reduce"}));
  EXPECT_TRUE(refuses({"gather", "-b", "4X"}, {"-b is \"4X\"", "4K"}));
  EXPECT_TRUE(refuses({"gather", "-b", "2M", "-e", "1M"}, {"more than the 1048576 of -e"}));
  EXPECT_TRUE(refuses({"gather", "-b", "1", "-e", "4"}, {"no size up to -e"}));
  EXPECT_TRUE(refuses({"gather", "-f", "1"}, {"-f is \"1\"", "from 2"}));
  EXPECT_TRUE(refuses({"gather", "-r", "2"}, {"-r is \"2\"", "from 0 to 1"}));
  EXPECT_TRUE(refuses({"gather", "-d", "i32", "--out-dtype", "f32"}, {"i32 cannot be cast"}));
  EXPECT_TRUE(refuses({"all_reduce", "-d", "bool"}, {"bool has no sum"}));
  EXPECT_TRUE(refuses({"gather", "--compare", "nccl"}, {"the peer for --compare is mpi"}));
  EXPECT_TRUE(
      refuses({"gather", "--json", folder.path() / "no" / "x"}, {"cannot write", "No such"}));
}

TEST_F(Bench, OneRankThatMayNotReadItsPeersSendsAllDownTheSlowerPath) {
  const Arguments job = {BENCH, "all_gather", "-b", "1M", "-e", "1M", "-n", "4"};
  expect_one_warning(launch(1, job + Arguments{":", "-n", "1", REFUSE_SINGLE_COPY} + job,
                            {"OMPI_MCA_btl_vader_single_copy_mechanism=none"}),
                     "rank 1 may not use process_vm_readv (Operation not permitted)");
}

TEST_F(Bench, DockersSmallSharedMemoryDoesNotSlowItDown) {
  const Arguments in_a_small_one = {
      "unshare", "--mount", "sh", "-c", R"(mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@")",
      "sh"};
  if (execute(in_a_small_one + Arguments{"true"}).status != 0) GTEST_SKIP() << "needs root";
  const Outcome run = execute(in_a_small_one + Arguments{MPIEXEC, "-n", "4", BENCH, "all_reduce",
                                                         "-b", "8", "-e", "32M", "-f", "2048", "-n",
                                                         "1", "-w", "0", "--buffers", "library"});
  EXPECT_EQ(run.status, 0) << run.out << run.err;
  EXPECT_EQ(run.err, "");
}

class StepBench : public Bench {
 protected:
  Json step(const std::string& program, int ranks, const Arguments& flags,
            const Arguments& settings = {}) {
    outcome = launch(
        ranks, Arguments{program, "step", "--model", kTinyGpt2, "-n", "2", "--json", file} + flags,
        settings + Arguments{"MESHARD_GPU_STAGING_BYTES=65536"});
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    Json report = Json::parse(read_file(file));
    EXPECT_EQ(report["wrong"], 0);
    EXPECT_GT(report["step_ms"], 0);
    return report;
  }
};

TEST_F(StepBench, RunsBesideMpiAndWithCompute) {
  for (const char* dtype : {"bf16", "f32"}) {
    EXPECT_GT(step(BENCH, 3, {"--compare", "mpi", "--param-dtype", dtype})["mpi_step_ms"], 0);
  }
  const Json report = step(BENCH, 2, {"--compute-ms", "1.5"});
  EXPECT_EQ(report["compute_ms"], 7.5);
  EXPECT_TRUE(report["mpi_step_ms"].is_null());
  EXPECT_TRUE(mentions(outcome.out, {"stayed exposed"}));
  EXPECT_TRUE(ends_in_one_error(launch(2, {BENCH, "step", "--compute-ms", "-1"}),
                                {"--compute-ms is \"-1\""}));
  EXPECT_TRUE(ends_in_one_error(launch(2, {BENCH, "step", "--mesh", "tp", "--compare", "mpi"}),
                                {"without rep, tp and ep"}));
}

#ifdef SIMULATED_BENCH
TEST_F(StepBench, RunsOnGpus) {
  step(SIMULATED_BENCH, 4, {"--device", "cuda", "--mesh", "dp=2,tp=2"});
}
#endif

#ifdef TOOL
TEST_F(StepBench, BuildAllocatesExactlyWhatThePlanCommandSays) {
  for (const auto& [ranks, mesh] :
       {std::pair{1, "dp=1"}, {5, "dp=5"}, {5, "tp=5"}, {8, "rep=2,dp=2,tp=2"}}) {
    const Arguments flags = Arguments{"--mesh", mesh, "--param-dtype", "bf16"} +
                            (ranks == 8 ? Arguments{"--keep"} : Arguments{});
    const Json plan =
        Json::parse(execute(Arguments{TOOL, "plan", kTinyGpt2, "--json"} + flags).out);
    EXPECT_EQ(step(BENCH, ranks, flags)["allocated_bytes"], plan["memory"]["build"]) << mesh;
  }
}

TEST_F(StepBench, BuildAllocatesWhatThePlanSaysWithExpertsFp8NodeShardsAndOffload) {
  Scratch models;
  const std::string experts =
      models.put("config.json", R"({"model_type": "mixtral", "vocab_size": 50,
      "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2,
      "num_key_value_heads": 2, "num_local_experts": 4})");
  const auto check = [&](const std::string& program, const std::string& device,
                         const std::string& mesh, const std::string& dtype) {
    const Arguments flags = {"--model",  experts,         "--mesh",
                             mesh,       "--param-dtype", dtype,
                             "--device", device,          "--reshard-within-node",
                             "--offload"};
    const Json plan = Json::parse(
        execute(Arguments{TOOL, "plan", "--json", "--ranks-per-node", "4"} + flags).out)["memory"];
    const Json report = step(program, 6, flags + Arguments{"--compare", "plain"},
                             {"MESHARD_PRETEND_NODES=0,0,0,0,1,1"});
    EXPECT_EQ(report["allocated_bytes"], plan["build"]) << mesh;
    EXPECT_GT(report["plain_step_ms"], 0);
    EXPECT_GT(plan["node_shards"], 0);
    EXPECT_EQ(plan["offloaded"] > 0, device == "cuda");
  };
  check(BENCH, "host", "dp=3,ep=2", "fp8");
#ifdef SIMULATED_BENCH
  check(SIMULATED_BENCH, "cuda", "dp=6", "bf16");
#endif
}
#endif

TEST_F(Bench, OfGroupsTimesEachWayBesideMpi) {
  outcome = launch(3, {BENCH, "groups", "-n", "3", "--json", file});
  EXPECT_TRUE(mentions(outcome.out, {"duplicate, one all_reduce", "equal mesh"})) << outcome.err;
  const Json results = Json::parse(read_file(file))["results"];
  EXPECT_EQ(results.size(), 8U);
  for (const Json& row : results) EXPECT_TRUE(row["time_us"] > 0 && row["mpi_time_us"] > 0) << row;
}

// Each of these ends in an error if any contestant's result is wrong.
TEST_F(Bench, OfHalosDotProductsAndVariantsTimeEachRowBesideItsPeer) {
  const auto expect_rows = [&](const Arguments& command, std::size_t rows, const char* column) {
    outcome = launch(3, command + Arguments{"-n", "2", "-w", "1", "--json", file});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const Json results = Json::parse(read_file(file))["results"];
    EXPECT_EQ(results.size(), rows);
    for (const Json& row : results) EXPECT_GT(row.at(column), 0) << row;
  };
  expect_rows({BENCH, "halo", "--compare", "mpi", "--sides", "7,32", "--periodic", "all"}, 6,
              "vs_mpi");
  expect_rows({BENCH, "halo", "--compare", "mpi", "--sides", "7", "--buffers", "user"}, 3,
              "vs_mpi");
  expect_rows({BENCH, "dot", "--counts", "1000"}, 3, "exact/plain");
  expect_rows({BENCH, "variants", "--sizes", "4K"}, 11, "vs_mpi");
#ifdef SIMULATED_BENCH
  const Arguments on_gpus = {"env", "MESHARD_GPU_STAGING_BYTES=65536", SIMULATED_BENCH};
  expect_rows(on_gpus + Arguments{"halo", "--device", "cuda", "--sides", "7"}, 3, "meshard_us");
  expect_rows(on_gpus + Arguments{"dot", "--device", "cuda", "--counts", "1000"}, 3, "exact_us");
#endif
  EXPECT_TRUE(refuses({"halo", "--sides", "0"}, {"--sides", "not in range"}));
}

TEST(CheckpointBench, ChecksWhatComesBackAndLeavesNothing) {
  const Scratch folder;
  const std::string file = folder.path() / "report.json";
  const Outcome outcome =
      launch(3, {BENCH, "checkpoint", "--dir", folder.path(), "--bytes", "9M", "--tensors", "3",
                 "--split", "columns", "-n", "2", "--json", file});
  EXPECT_TRUE(mentions(outcome.out, {"9.0 MiB in 3 tensors", "wrong elements: 0"})) << outcome.err;
  EXPECT_GT(Json::parse(read_file(file))["async_stall_ms"], 0);
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder.path())), 1);
  EXPECT_TRUE(ends_in_one_error(launch(2, {BENCH, "checkpoint", "--dir", file, "--bytes", "1K"}),
                                {"cannot make a folder"}));
}

}  // namespace
}  // namespace meshard::test
