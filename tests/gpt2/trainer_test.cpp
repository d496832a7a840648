// Runs meshard-gpt2 as a user does.

#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "checkpoint/files/safetensors.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

using Json = nlohmann::json;

struct Step {
  double loss = 0;
  double norm = 0;

  friend bool operator==(const Step&, const Step&) = default;
};

std::vector<Step> steps_of(const Outcome& outcome, std::size_t first = 1) {
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  const std::regex format(
      R"(step (\d+) loss (\d+\.\d{6}) grad_norm (\d+\.\d{6}) tokens/s [\d.]+ left \d+:\d\d:\d\d)");
  std::vector<Step> steps;
  for (const std::string& line : lines_starting(outcome.out, "step ")) {
    std::smatch parts;
    if (!std::regex_match(line, parts, format) || std::stoul(parts[1]) != steps.size() + first) {
      ADD_FAILURE() << "a malformed line: " << line;
      break;
    }
    steps.push_back({.loss = std::stod(parts[2]), .norm = std::stod(parts[3])});
  }
  return steps;
}

/// The reference's run. Later flags override these.
Arguments tiny_run(const std::filesystem::path& weights = kTinyGpt2) {
  return Arguments{TRAINER, "--weights", weights, "--tokens", kTinyGpt2 / "tokens.bin"} +
         Arguments{"--steps", "12", "--batch", "12", "--seq", "16"} +
         Arguments{"--lr", "0.003", "--weight-decay", "0.1", "--clip", "1"};
}

void expect_reference(const Outcome& outcome, double loss_tolerance, double norm_tolerance,
                      std::size_t done = 0) {
  const Json expected = Json::parse(read_file(kTinyGpt2 / "expected.json"))["steps"];
  const std::vector<Step> steps = steps_of(outcome, done + 1);
  ASSERT_EQ(done + steps.size(), 12U);
  for (std::size_t index = done; index < 12; ++index) {
    const double norm = expected[index]["grad_norm"];
    EXPECT_NEAR(steps[index - done].loss, expected[index]["loss"], loss_tolerance)
        << "step " << index + 1;
    EXPECT_NEAR(steps[index - done].norm, norm, norm * norm_tolerance) << "step " << index + 1;
  }
}

class AtRanks : public testing::TestWithParam<int> {};

TEST_P(AtRanks, F32MatchesPyTorch) { expect_reference(launch(GetParam(), tiny_run()), 1e-4, 1e-3); }

TEST_P(AtRanks, SixteenBitsStayClose) {
  const Outcome bf16 = launch(GetParam(), tiny_run() + Arguments{"--param-dtype", "bf16"});
  const Outcome f16 = launch(GetParam(), tiny_run() + Arguments{"--param-dtype", "f16"});
  expect_reference(bf16, 5e-3, 2e-2);
  expect_reference(f16, 5e-3, 2e-2);
  EXPECT_NE(steps_of(bf16), steps_of(f16));
}

INSTANTIATE_TEST_SUITE_P(Trainer, AtRanks, testing::Values(1, 2, 3, 4, 6),
                         testing::PrintToStringParamName());

TEST(TrainerMeshes, AllMatchPyTorch) {
  for (const auto& [ranks, mesh, microbatches] : {std::tuple{6, "dp=3,tp=2", "1"},
                                                  {6, "dp=2,tp=3", "1"},
                                                  {7, "tp=7", "1"},
                                                  {4, "rep=2,dp=2", "1"},
                                                  {8, "rep=2,dp=2,tp=2", "1"},
                                                  {2, "dp", "2"},
                                                  {8, "tp=2,rep=2,dp", "3"},
                                                  {3, "rep", "4"}}) {
    SCOPED_TRACE(mesh);
    expect_reference(
        launch(ranks, tiny_run() + Arguments{"--mesh", mesh, "--microbatches", microbatches}), 1e-4,
        1e-3);
  }
}

const Arguments kMuon = {"--optimizer", "muon",   "--warmup", "3",
                         "--decay",     "cosine", "--min-lr", "3e-4"};

void expect_losses(const std::vector<Step>& steps, std::span<const Step> expected,
                   double tolerance) {
  ASSERT_EQ(steps.size(), expected.size());
  for (std::size_t index = 0; index < steps.size(); ++index)
    EXPECT_NEAR(steps[index].loss, expected[index].loss, tolerance) << "line " << index + 1;
}

TEST(TrainerMuon, MatchesPyTorchAndItselfOnAnyMesh) {
  std::vector<Step> of_pytorch;
  const Json expected = Json::parse(read_file(kTinyGpt2 / "expected-muon.json"));
  for (const double loss : expected["losses"]) of_pytorch.push_back({loss});
  const std::vector<Step> alone = steps_of(execute(tiny_run() + kMuon));
  // PyTorch iterates in bf16, and the trainer in f32.
  expect_losses(alone, of_pytorch, 1e-3);
  for (const auto& [ranks, mesh] : {std::pair{3, "dp"}, {6, "dp=3,tp=2"}})
    expect_losses(steps_of(launch(ranks, tiny_run() + kMuon + Arguments{"--mesh", mesh})), alone,
                  1e-4);
}

/// Has a copy of the tiny model to change.
class Trainer : public testing::Test {
 protected:
  Trainer() {
    configure({});
    folder.put("model.safetensors", weights);
  }

  void configure(const Json& changes) {
    Json config = Json::parse(read_file(kTinyGpt2 / "config.json"));
    if (!changes.is_null()) config.update(changes);
    folder.put("config.json", config.dump());
  }

  [[nodiscard]] std::vector<TensorValues> tensors() const {
    std::vector<TensorValues> all;
    for (const auto& [name, stored] : detail::read_header(kTinyGpt2 / "model.safetensors")) {
      const ConstView data(&weights[stored.begin], element_count(stored.shape), DType::f32);
      all.push_back({name, stored.shape, DType::f32, read(data)});
    }
    return all;
  }

  Outcome run(const Arguments& flags = {}, int ranks = 3) {
    return launch(ranks, tiny_run(folder.path()) + flags);
  }

  testing::AssertionResult stops(const Arguments& flags, std::initializer_list<std::string> parts) {
    const Outcome outcome = run(flags);
    EXPECT_TRUE(lines_starting(outcome.out, "step ").empty());
    return ends_in_one_error(outcome, parts);
  }

  Scratch folder;
  std::string weights = read_file(kTinyGpt2 / "model.safetensors");
};

TEST_F(Trainer, RunsWithoutMpirunAndEndsWithASummary) {
  const Outcome outcome = execute(tiny_run());
  expect_reference(outcome, 1e-4, 1e-3);
  EXPECT_TRUE(
      mentions(outcome.out, {"ranks 1,", "memory per rank: ", "waiting for communication: "}));
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Trainer, SixStepsASaveAndSixMoreGiveTheBitsOfTwelve) {
  for (const std::string dtype : {"f32", "f16"}) {
    const std::filesystem::path straight = folder.path() / ("straight " + dtype);
    const std::filesystem::path halves = folder.path() / ("halves " + dtype);
    const Arguments flags = {"--param-dtype", dtype, "--save"};
    run(flags + Arguments{straight, "--save-every", "5", "--keep", "2"});
    run(flags + Arguments{halves, "--resume", halves, "--steps", "6"});
    // The other flags come from the checkpoint.
    const Outcome resumed = launch(3, {TRAINER, "--resume", halves, "--save", halves, "--steps",
                                       "12", "--tokens", kTinyGpt2 / "tokens.bin"});
    EXPECT_EQ(steps_of(resumed, 7).size(), 6U);
    EXPECT_EQ(read_file(halves / "step-12/meshard.json"),
              read_file(straight / "step-12/meshard.json"));
    EXPECT_FALSE(exists(straight / "step-5"));
    EXPECT_TRUE(exists(straight / "step-10/config.json"));
  }
}

TEST_F(Trainer, Fp8StaysCloseOnAnyNodesAndDevice) {
  const Arguments fp8 = {"--param-dtype", "fp8", "--reshard-within-node"};
  const Outcome outcome = launch(3, tiny_run() + fp8, {"MESHARD_PRETEND_NODES=0,0,1"});
  expect_reference(outcome, 2e-2, 1e-1);
  EXPECT_TRUE(mentions(outcome.out, {"seq 16, fp8", "node shards"}));
#ifdef SIMULATED_TRAINER
  Arguments on_gpus = tiny_run() + fp8 + kMuon + Arguments{"--steps", "3"};
  const std::vector<Step> on_host = steps_of(execute(on_gpus));
  on_gpus[0] = SIMULATED_TRAINER;
  expect_losses(steps_of(launch(2, on_gpus + Arguments{"--device", "cuda", "--offload"},
                                {"MESHARD_GPU_STAGING_BYTES=65536"})),
                on_host, 2e-3);
#endif
}

// The job script, with an srun that sends one of three ranks a signal once a step has been saved.
TEST_F(Trainer, APreemptedSlurmJobSavesIsRequeuedAndGoesOnWithTheSameBits) {
  folder.put("srun", R"(#!/bin/sh
shift 2
exec "$MPIEXEC" -n 2 "$TRAINER" "$@" : -n 1 sh -c '"$0" "$@" &
  until [ -e run-7/step-2 ]; do sleep 0.01; done; kill -TERM $!; wait $!' "$TRAINER" "$@"
)");
  folder.put("scontrol", "#!/bin/sh\necho scontrol \"$@\"\n");
  for (const char* program : {"srun", "scontrol"})
    std::filesystem::permissions(folder.path() / program, std::filesystem::perms::owner_all);
  Arguments flags = tiny_run() + Arguments{"--optimizer", "muon", "--warmup", "9"};
  flags.erase(flags.begin());
  const Outcome job =
      execute(Arguments{"env", "-C", folder.path(), "bash", TRAIN_SBATCH} + flags +
                  Arguments{"--steps", "999999", "--save-every", "2"},
              {"PATH=" + folder.path().string() + ":" + std::getenv("PATH"), "SLURM_JOB_ID=7",
               "MPIEXEC=" MPIEXEC, std::string("TRAINER=") + TRAINER});
  const std::size_t done = steps_of(job).size();
  EXPECT_TRUE(
      mentions(job.out, {"stopping after step " + std::to_string(done) + " on SIGTERM",
                         "saved run-7/step-" + std::to_string(done), "scontrol requeue 7"}));

  const Arguments further = {"--steps", std::to_string(done + 2)};
  const Outcome resumed = launch(3, Arguments{TRAINER, "--resume", folder.path() / "run-7",
                                              "--tokens", kTinyGpt2 / "tokens.bin"} +
                                        further);
  const std::vector<Step> straight = steps_of(launch(3, Arguments{TRAINER} + flags + further));
  EXPECT_EQ(steps_of(resumed, done + 1), std::vector(straight.end() - 2, straight.end()));
}

TEST_F(Trainer, ResumesWithTheFlagsOfTheStepThatItLoads) {
  const std::filesystem::path series = folder.path() / "run";
  run({"--save", series, "--steps", "6"}, 2);
  run({"--resume", series, "--save", series, "--steps", "7"}, 2);
  // No step is trained, so none is saved, and step 7 keeps its name.
  run({"--resume", series / "step-6", "--save", series, "--steps", "6"}, 1);
  const Arguments resume = {TRAINER,  "--resume", series, "--tokens", kTinyGpt2 / "tokens.bin",
                            "--steps"};
  EXPECT_EQ(launch(2, resume + Arguments{"8", "--save", series, "--lr", "0.5"}).status, 0);
  for (const char* step : {"run/step-7/", "run/step-8/"}) {
    const std::string name = step + std::string("model.safetensors");
    std::string bytes = read_file(folder.path() / name);
    bytes.back() ^= 1;
    folder.put(name, bytes);
  }
  folder.put("run/step-6/trainer-flags.txt", "--lr 0.9");
  folder.put("run/step-6/config.json", "");
  Outcome outcome = launch(2, resume + Arguments{"12"});
  EXPECT_TRUE(
      mentions(std::exchange(outcome.err, {}), {"step-7 is passed over", "step-8 is passed over"}));
  expect_reference(outcome, 1e-4, 1e-3, 6);
}

TEST_F(Trainer, ResumesOnOtherMeshes) {
  const std::string series = folder.path() / "run";
  run({"--save", series, "--steps", "6", "--mesh", "dp=2,tp=2"}, 4);
  for (const auto& [ranks, mesh] : {std::pair{1, "dp"}, {5, "tp"}, {6, "rep=2,dp=3"}}) {
    expect_reference(
        run({"--resume", ranks == 1 ? series + "/step-6" : series, "--mesh", mesh}, ranks), 1e-4,
        1e-3, 6);
  }
  EXPECT_TRUE(stops({"--resume", series + "-typo"}, {"run-typo is no checkpoint"}));
  EXPECT_TRUE(stops({"--save", folder.path()}, {"holds a model"}));
  EXPECT_TRUE(stops({"--save", folder.path() / "config.json/x"}, {"--save", "Not a directory"}));
  EXPECT_TRUE(stops({"--save", series}, {"step-6 of an earlier run"}));
  EXPECT_TRUE(
      stops({"--save", series, "--weights", series + "/step-6"}, {"step-6 of an earlier run"}));
  const std::filesystem::path cut =
      folder.put("cut/step-3/meshard.json", "{").parent_path().parent_path();
  EXPECT_TRUE(stops({"--save", cut, "--resume", cut}, {"has 1 step, but none is sound"}));
  const std::filesystem::path fast = folder.path() / "fast";
  EXPECT_TRUE(
      ends_in_one_error(run({"--save", fast, "--save-every", "1", "--lr", "1e30"}), {"diverged"}));
  EXPECT_TRUE(exists(fast / "step-1"));
  EXPECT_TRUE(stops({"--save-every", "2"}, {"requires --save"}));
  const std::string fewer = folder.put("fewer.bin", read_file(kTinyGpt2 / "tokens.bin").substr(2));
  EXPECT_TRUE(stops({"--resume", series, "--tokens", fewer},
                    {"the data differs", "give the same --tokens"}));
  const Outcome without_data = launch(
      2, {TRAINER, "--resume", series, "--text", folder.put("text", std::string(2305, 'A'))});
  EXPECT_TRUE(ends_in_one_error(without_data, {"the data differs", "as many others"}));
  EXPECT_FALSE(mentions(without_data.err, {"overwritten"}));
}

TEST_F(Trainer, MatchesAcrossNodes) {
  const Outcome outcome =
      launch(6, tiny_run() + Arguments{"--mesh", "dp=6"}, {"MESHARD_PRETEND_NODES=0,1,1,2"});
  expect_reference(outcome, 1e-4, 1e-3);
  EXPECT_TRUE(mentions(outcome.out, {"nodes 3"}));
}

#ifdef SIMULATED_TRAINER
TEST_F(Trainer, MatchesWithItsShardsOnGpus) {
  Arguments command = tiny_run() + Arguments{"--device", "cuda"};
  command[0] = SIMULATED_TRAINER;
  const Outcome outcome =
      launch(8, command + Arguments{"--mesh", "rep=2,dp=2,tp=2", "--microbatches", "3"},
             {"MESHARD_GPU_STAGING_BYTES=65536"});
  expect_reference(outcome, 1e-4, 1e-3);
  EXPECT_TRUE(mentions(outcome.out, {"on its GPU"}));
}
#endif

// Without a driver, with one that shows no GPU, or in a build without CUDA.
TEST_F(Trainer, SaysOnceWhyItHasNoGpu) {
  EXPECT_TRUE(ends_in_one_error(
      launch(2, tiny_run() + Arguments{"--device=cuda"}, {"CUDA_VISIBLE_DEVICES=-1"}),
      {"CUDA", "asked", ", but "}));
  EXPECT_TRUE(stops({"--device", "gpu"}, {"--device", "cuda"}));
}

TEST_F(Trainer, WithoutFlagsTheLossFallsAlikeOnAnyRanks) {
  const std::vector<Step> steps = steps_of(launch(2, {TRAINER}));
  ASSERT_EQ(steps.size(), 200U);
  EXPECT_GT(steps.front().loss, 5.4);
  EXPECT_LT(steps.back().loss, 2.3);
  EXPECT_NEAR(steps_of(launch(4, {TRAINER, "--steps", "3", "--mesh", "dp,tp=2"})).at(2).loss,
              steps[2].loss, 1e-4);
  EXPECT_EQ(steps_of(launch(3, {TRAINER, "--steps", "1"})).size(), 1U);
}

TEST_F(Trainer, ReadsOldStyleFoldersWithAnIndex) {
  std::array<std::vector<TensorValues>, 2> parts;
  parts[0].push_back({"h.0.attn.bias", {1, 1, 2, 2}, DType::f16, {1, 0, 1, 1}});
  parts[1].push_back({"transformer.h.1.attn.masked_bias", {}, DType::f32, {-1e4}});
  for (TensorValues tensor : tensors()) {
    tensor.name.erase(0, std::string_view("transformer.").size());
    parts[tensor.shape.size() - 1].push_back(tensor);
    if (tensor.name == "wte.weight")
      parts[0].push_back({"lm_head.weight", tensor.shape, DType::f32, tensor.values});
  }
  Json index;
  for (const int part : {0, 1}) {
    const std::string file = "model-" + std::to_string(part) + ".safetensors";
    folder.put(file, safetensors(parts[part]));
    for (const TensorValues& tensor : parts[part]) index["weight_map"][tensor.name] = file;
  }
  std::filesystem::remove(folder.path() / "model.safetensors");
  folder.put("model.safetensors.index.json", index.dump());
  expect_reference(run(), 1e-4, 1e-3);
}

TEST_F(Trainer, TakesTheHeadAsTheConfigSays) {
  std::vector<TensorValues> all = tensors();
  const TensorValues table = all.back();
  ASSERT_EQ(table.name, "transformer.wte.weight");
  all.back().name = "lm_head.weight";
  folder.put("model.safetensors", safetensors(all));
  expect_reference(run(), 1e-4, 1e-3);

  // A head of zeros gives every word the same score.
  all.back().values.assign(table.values.size(), 0);
  all.push_back(table);
  folder.put("model.safetensors", safetensors(all));
  EXPECT_TRUE(stops({}, {"\"lm_head.weight\" that differs", "tie_word_embeddings"}));
  configure({{"tie_word_embeddings", false}});
  EXPECT_NEAR(steps_of(run()).at(0).loss, std::log(101), 1e-5);
}

TEST_F(Trainer, ARankMayHaveNoneOfTheHiddenUnits) {
  std::vector<TensorValues> all = tensors();
  for (TensorValues& tensor : all) {
    std::ranges::replace(tensor.shape, 144, 2);
    tensor.values.resize(element_count(tensor.shape));
  }
  folder.put("model.safetensors", safetensors(all));
  configure({{"n_inner", 2}});
  EXPECT_NEAR(steps_of(run({"--mesh", "tp=3"})).at(11).loss, steps_of(run()).at(11).loss, 1e-4);
}

TEST_F(Trainer, KnowsTheConfigsOtherKeyNames) {
  configure(
      {{"n_head", nullptr}, {"num_attention_heads", 6}, {"n_embd", nullptr}, {"hidden_size", 36}});
  expect_reference(run(), 1e-4, 1e-3);
}

TEST_F(Trainer, AFrequentTokenKeepsItsWholeGradientInBf16) {
  std::string text;
  while (text.size() <= 8192) text += "AAB";
  const Arguments run = {TRAINER,   "--weights", kTinyGpt2, "--text", folder.put("text", text),
                         "--batch", "512",       "--seq",   "16",     "--steps",
                         "1"};
  const double exact = steps_of(execute(run)).at(0).norm;
  EXPECT_NEAR(steps_of(execute(run + Arguments{"--param-dtype", "bf16"})).at(0).norm, exact,
              exact * 5e-3);
}

TEST_F(Trainer, BytesAreTokensAndTheDataRepeats) {
  const std::string tokens = read_file(kTinyGpt2 / "tokens.bin");
  std::string bytes;
  for (std::size_t index = 0; index < 400; ++index) bytes += tokens[2 * index];
  const std::vector<Step> steps =
      steps_of(launch(2, {TRAINER, "--weights", kTinyGpt2, "--text", folder.put("text", bytes),
                          "--batch", "12", "--seq", "16", "--lr", "0", "--steps", "3"}));
  ASSERT_EQ(steps.size(), 3U);
  EXPECT_NEAR(steps[0].loss, 4.748258, 1e-4);
  EXPECT_NE(steps[1], steps[0]);
  EXPECT_EQ(steps[2], steps[0]);
}

std::string npy(const std::string& dtype, const std::string& shape, const std::string& data) {
  std::string header =
      "{'descr': '" + dtype + "', 'fortran_order': False, 'shape': " + shape + ", }";
  header.resize(118, ' ');
  return std::string("\x93NUMPY\x01\x00\x76\x00", 10) + header + data;
}

TEST_F(Trainer, ReadsTheTokenFilesOfLlmcAndNumPy) {
  const std::string tokens = read_file(kTinyGpt2 / "tokens.bin");
  std::string wide;
  for (std::size_t byte = 0; byte < tokens.size(); byte += 2)
    wide += {tokens[byte], 0, 0, 0, 0, 0, 0, 0};
  const std::array<std::int32_t, 256> header = {20240520, 1, 2305};
  const std::string llmc(reinterpret_cast<const char*>(header.data()), sizeof(header));
  for (const std::string& file :
       {llmc + tokens, npy("<u2", "(2305,)", tokens), npy("<i8", "(5, 461)", wide)}) {
    expect_reference(run({"--tokens", folder.put("ids", file)}, 2), 1e-4, 1e-3);
  }
}

TEST_F(Trainer, KeepsTheTokenizerAndResumesPastAChangedByte) {
  const std::filesystem::path series = folder.path() / "run";
  for (const char* name : {"tokenizer.json", "merges.txt"}) folder.put(name, name);
  EXPECT_EQ(run({"--save", series, "--steps", "7", "--save-every", "6"}).err, "");
  std::string bytes = read_file(series / "step-7/optimizer/model.safetensors");
  bytes.back() ^= 1;
  folder.put("run/step-7/optimizer/model.safetensors", bytes);
  const Outcome resumed = launch(2, {TRAINER, "--resume", series, "--save", series, "--steps", "12",
                                     "--tokens", kTinyGpt2 / "tokens.bin"});
  expect_reference(resumed, 1e-4, 1e-3, 6);
  EXPECT_EQ(lines_starting(resumed.err, "meshard: ").size(), 2U);
  EXPECT_TRUE(mentions(resumed.err, {"step-7 is passed over"}));
  for (const char* name : {"tokenizer.json", "merges.txt"})
    EXPECT_EQ(read_file(series / "step-12" / name), name);
}

TEST_F(Trainer, PrintsHelpOnce) {
  const Outcome outcome = launch(3, {TRAINER, "--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(lines_starting(outcome.out, "  --weights").size(), 1U);
}

TEST_F(Trainer, StopsAtBadFlags) {
  EXPECT_TRUE(stops({"--mesh", "dp=2"}, {"dp=2 needs 2 ranks, but the world has 3"}));
  EXPECT_TRUE(stops({"--mesh", "xp=3"}, {"unknown axis \"xp\""}));
  EXPECT_TRUE(stops({"--batch", "10"}, {"--batch 10 cannot be divided among 3 ranks"}));
  EXPECT_TRUE(stops({"--microbatches", "3"}, {"3 ranks and 3 microbatches", "multiple of 9"}));
  EXPECT_TRUE(stops({"--seq", "20"}, {"--seq 20", "19 positions"}));
  EXPECT_TRUE(stops({"--steps", "-1"}, {"--steps", "whole number"}));
  EXPECT_TRUE(stops({"--lr", "0,003"}, {"--lr", "\"0,003\""}));
  EXPECT_TRUE(stops({"--param-dtype", "fp4"}, {"--param-dtype", "fp4"}));
  EXPECT_TRUE(stops({"--min-lr", "1"}, {"--min-lr 1 is above --lr 0.003"}));
  EXPECT_TRUE(stops({"--wieghts", "x"}, {"--wieghts", "--help"}));
}

TEST_F(Trainer, StopsAtBadTokens) {
  const std::string tokens = read_file(kTinyGpt2 / "tokens.bin");
  const auto with = [&](const std::string& bytes) {
    return Arguments{"--tokens", folder.put("t.bin", bytes)};
  };
  // Only the last rank reads the last token.
  EXPECT_TRUE(stops(with(tokens + std::string{101, 0}), {"token 101 at position 2305", "of 101"}));
  EXPECT_TRUE(stops(with(tokens.substr(1)), {"t.bin", "odd number"}));
  EXPECT_TRUE(stops(with(tokens.substr(0, 384)), {"has 192 tokens", "needs 193"}));
  EXPECT_TRUE(stops(with(std::string(kLfsPointer)), {"t.bin", "Git LFS pointer"}));
  EXPECT_TRUE(stops({"--tokens", folder.path() / "none"}, {"none", "No such file"}));

  std::string wide;
  for (std::size_t byte = 0; byte < tokens.size(); byte += 2) wide += {tokens[byte], 0, 0, 0};
  EXPECT_TRUE(stops(with(wide), {"32 or 64-bit ids"}));
  EXPECT_TRUE(stops(with("PK\x03\x04" + tokens), {"NumPy .npz", "tofile"}));
  EXPECT_TRUE(stops(with(npy("<f4", "(1,)", "1234")), {"dtype <f4", "integers"}));
  EXPECT_TRUE(stops(with(npy("<u2", "(2306,)", tokens)), {"its header describes"}));
  EXPECT_TRUE(stops(with(read_file(kTinyGpt2 / "config.json")), {"is text", "--text"}));
}

TEST_F(Trainer, StopsAtBadWeights) {
  EXPECT_TRUE(stops({"--weights", folder.path() / "none"}, {"none", "No such file"}));
  folder.put("model.safetensors", weights.substr(0, weights.size() - 1000));
  EXPECT_TRUE(stops({}, {"model.safetensors is cut short"}));
  folder.put("model.safetensors", kLfsPointer);
  EXPECT_TRUE(stops({}, {"model.safetensors is a Git LFS pointer"}));
  std::filesystem::remove(folder.path() / "model.safetensors");
  EXPECT_TRUE(stops({}, {"neither model.safetensors"}));

  std::vector<TensorValues> poisoned = tensors();
  poisoned[0].values[0] = std::nan("");
  folder.put("model.safetensors", safetensors(poisoned));
  EXPECT_TRUE(stops({}, {"diverged at step 1"}));
}

TEST_F(Trainer, StopsAtABadConfig) {
  configure({{"n_layer", 4}});
  EXPECT_TRUE(stops({}, {"config.json", "lacks transformer.h.3.mlp"}));
  // Its activations alone would take 400 GB.
  configure({{"n_embd", 6'000'000}, {"n_inner", 144}});
  EXPECT_TRUE(stops({"--batch", "300"}, {"config.json", "but [6000000, 144] is needed"}));
  configure({{"n_inner", 100}});
  EXPECT_TRUE(stops({}, {"[36, 144], but [36, 100] is needed"}));
  configure({{"activation_function", "relu"}});
  EXPECT_TRUE(stops({}, {"activation_function is \"relu\""}));
  configure({{"n_head", "6"}});
  EXPECT_TRUE(stops({}, {"n_head is \"6\"", "whole number"}));
  folder.put("config.json", "{\"n_layer\": 3,");
  EXPECT_TRUE(stops({}, {"config.json has broken JSON"}));
  folder.put("config.json",
             "{\"deep\": " + std::string(200'000, '[') + std::string(200'000, ']') + "}");
  EXPECT_TRUE(stops({}, {"config.json has JSON nested over 32 deep"}));
}

}  // namespace
}  // namespace meshard::test
