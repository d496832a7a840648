// Runs `meshard plan` as a user does.

#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

nlohmann::json plan_of(const std::string& model, const std::string& mesh,
                       const Arguments& more = {}) {
  const Outcome outcome =
      execute(Arguments{TOOL, "plan", "--json", "--model", model, "--mesh", mesh} + more);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return nlohmann::json::parse(outcome.out);
}

constexpr std::size_t kMiB = std::size_t{1} << 20;

/// Plans small models from configs that it writes.
class PlanOfConfig : public testing::Test {
 protected:
  using Keys = nlohmann::json;

  /// Its heads are 8 wide. Returns the path.
  std::string config(const std::string& type, const Keys& more = Keys::object()) {
    Keys keys = {{"model_type", type},      {"vocab_size", 101},      {"hidden_size", 48},
                 {"intermediate_size", 80}, {"num_hidden_layers", 4}, {"num_attention_heads", 6},
                 {"num_key_value_heads", 2}};
    keys.update(more);
    return folder.put("config.json", keys.dump());
  }

  nlohmann::json parameters(const std::string& type, const Keys& more = Keys::object()) {
    return plan_of(config(type, more), "dp=2")["parameters"];
  }

  static testing::AssertionResult stops(const std::string& model, const Arguments& flags,
                                        std::initializer_list<std::string> parts) {
    return ends_in_one_error(execute(Arguments{TOOL, "plan", model, "--mesh"} + flags), parts);
  }

  /// A file of a Mixtral with one layer and four experts, which has a tensor for each expert.
  std::string put_mixtral_weights() {
    std::vector<TensorValues> tensors;
    const auto add = [&](const std::string& name, const Shape& shape) {
      tensors.push_back({name, shape, DType::bf16, std::vector<double>(element_count(shape))});
    };
    for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) add(name, {64, 16});
    add("model.norm.weight", {16});
    const std::string layer = "model.layers.0.";
    for (const char* norm : {"input", "post_attention"})
      add(layer + norm + "_layernorm.weight", {16});
    for (const char* name : {"q", "k", "v", "o"})
      add(layer + "self_attn." + name + "_proj.weight", {16, 16});
    add(layer + "block_sparse_moe.gate.weight", {4, 16});
    for (const char* number : {"0", "1", "2", "3"}) {
      const std::string expert = layer + "block_sparse_moe.experts." + number;
      add(expert + ".w1.weight", {80, 16});
      add(expert + ".w2.weight", {16, 80});
      add(expert + ".w3.weight", {80, 16});
    }
    return folder.put("model.safetensors", safetensors(tensors));
  }

  Scratch folder;
  const Keys mixtral_keys = {{"vocab_size", 64},
                             {"hidden_size", 16},
                             {"num_hidden_layers", 1},
                             {"num_attention_heads", 2},
                             {"num_local_experts", 4}};
};

TEST(PlanCommand, KnowsThePublishedSizes) {
  EXPECT_EQ(plan_of("gpt2-124m", "dp=2")["parameters"], 124'439'808);
  EXPECT_EQ(plan_of("llama-8b", "dp=2")["parameters"], 8'030'261'248);
  EXPECT_EQ(plan_of("llama-70b", "rep=16,dp=128,tp=8")["parameters"], 70'553'706'496);
  const nlohmann::json tiny = plan_of(kTinyGpt2, "dp=3,tp=2");
  EXPECT_EQ(tiny["parameters"], 52452);
  EXPECT_EQ(tiny["units"], 5);
  EXPECT_EQ(tiny["schedule"].back(), nlohmann::json({"reduce_scatter", "embedding"}));
}

TEST(PlanCommand, CountsMemoryAndTraffic) {
  // Four units of 1024 elements, and six gathers. A shard group has two nodes of two ranks.
  const Arguments flags = {"--ranks-per-node", "2", "--precision", "bf16"};
  const nlohmann::json plan = plan_of("4x1024", "rep=2,dp=4", flags);
  EXPECT_EQ(plan["memory"]["shards"], 4096);
  EXPECT_EQ(plan["memory"]["gathered"], 4096);
  EXPECT_EQ(plan["memory"]["optimizer"], 8192);
  const auto bytes = [](int inside, int between) {
    return nlohmann::json{{"inside_nodes", inside}, {"between_nodes", between}};
  };
  EXPECT_EQ(plan["traffic"]["gather"], bytes(6 * 1024, 6 * 512));
  EXPECT_EQ(plan["traffic"]["reduce_scatter"], bytes(4 * 1024, 4 * 1024));
  EXPECT_EQ(plan["traffic"]["all_reduce"], bytes(0, 4 * 1024));
  EXPECT_EQ(plan_of("4x1024", "dp=4",
                    flags + Arguments{"--device", "host", "--keep"})["traffic"]["gather"],
            bytes(0, 4 * 512));
}

TEST(PlanCommand, PrintsTablesAndRefusesBadInput) {
  const Arguments command = {TOOL, "plan", "llama-8b", "--mesh", "dp=64"};
  EXPECT_TRUE(
      mentions(execute(command).out, {"forward embedding", "...", "reduce_scatter model.layers.0",
                                      "all that build() allocates", "between nodes"}));
  const auto stops = [&](const Arguments& arguments, std::initializer_list<std::string> parts) {
    return ends_in_one_error(execute(arguments), parts);
  };
  EXPECT_TRUE(stops(command + Arguments{"--budget", "1G"}, {"budget is 1.0 GiB", "unit \"head\""}));
  EXPECT_TRUE(stops(command + Arguments{"--precision", "i8"}, {"dtype is i8"}));
  EXPECT_TRUE(stops(command + Arguments{"--ranks-per-node", "0"}, {"--ranks-per-node is \"0\""}));
  EXPECT_TRUE(
      stops({TOOL, "plan", "llama-9b", "--mesh", "dp=2"}, {"no model \"llama-9b\"", "llama-8b"}));
  EXPECT_TRUE(stops({TOOL, "plan", "llama-8b", "--mesh", "dp"}, {"needs a size"}));
  Scratch folder;
  const std::string quantised =
      folder.put("q.safetensors",
                 safetensors(R"({"w":{"dtype":"I8","shape":[70000],"data_offsets":[0,70000]}})",
                             std::string(70000, '\0')));
  EXPECT_TRUE(stops({TOOL, "plan", quantised, "--mesh", "dp=2"}, {"\"w\" as I8"}));
}

TEST(PlanCommand, KeepsAllOfTheTotalWithinTheBudget) {
  const Arguments flags = {"--precision", "bf16", "--budget", "24G"};
  constexpr std::size_t kBudget = std::size_t{24} << 30;
  nlohmann::json plan = plan_of("llama-8b", "dp=8", flags);
  const auto bytes = [&](const char* key) { return plan["memory"][key].get<std::size_t>(); };
  EXPECT_EQ(plan["prefetch"], 4);
  EXPECT_EQ(bytes("total"), bytes("build") + bytes("optimizer") + bytes("groups"));
  EXPECT_EQ(plan["memory_budget"], kBudget - bytes("optimizer") - bytes("groups"));
  const std::size_t total = bytes("total");
  EXPECT_LE(total, kBudget);
  EXPECT_GT(
      plan_of("llama-8b", "dp=8", {"--precision", "bf16", "--prefetch", "5"})["memory"]["total"],
      kBudget);
  for (const std::size_t less : {0, 1}) {
    const Arguments tight = {"--precision", "bf16", "--budget", std::to_string(total - less)};
    EXPECT_EQ(plan_of("llama-8b", "dp=8", tight)["prefetch"], 4 - less);
  }
  EXPECT_EQ(plan_of("llama-8b", "dp=8", flags + Arguments{"--prefetch", "2"})["prefetch"], 2);

  plan = plan_of("llama-8b", "dp=8", flags + Arguments{"--seq", "1024", "--recompute"});
  EXPECT_EQ(plan["prefetch"], 2);
  std::size_t sum = 0;
  for (const nlohmann::json& row : plan["memory_rows"]) sum += row["bytes"].get<std::size_t>();
  EXPECT_EQ(bytes("total"), sum);

  const Arguments command = Arguments{TOOL, "plan", "llama-8b", "--mesh", "dp=8"} + flags;
  EXPECT_TRUE(mentions(execute(command).out, {"FsdpOptions::prefetch = 4", "memory_budget = "}));
  const Outcome too_long = execute(command + Arguments{"--seq", "8192"});
  EXPECT_TRUE(
      ends_in_one_error(too_long, {"budget is 24.0 GiB", "lower --seq", "add --recompute"}));
  EXPECT_TRUE(mentions(too_long.err, {"\nactivations, estimated", "\nNCCL and staging"}));
}

// These are what the simulator charges for such a model, and for its calls along tp, ep and pp.
TEST_F(PlanOfConfig, EstimatesWhatGroupsCost) {
  const std::string model = config("mixtral");
  const auto groups = [&](const char* mesh, const char* dtype, const char* ranks_per_node) {
    return plan_of(model, mesh,
                   {"--precision", dtype, "--ranks-per-node", ranks_per_node})["memory"]["groups"];
  };
  EXPECT_EQ(groups("dp=8", "bf16", "8"), 1280 * kMiB);
  EXPECT_EQ(groups("dp=4", "f32", "4"), 608 * kMiB);
  EXPECT_EQ(groups("dp=8", "bf16", "4"), 1728 * kMiB);
  EXPECT_EQ(groups("dp=2,ep=4", "bf16", "8"), 2944 * kMiB);
  EXPECT_EQ(groups("dp=2,tp=4", "bf16", "4"), 2432 * kMiB);
  EXPECT_EQ(groups("rep=2,dp=4", "bf16", "4"), 2432 * kMiB);
  EXPECT_EQ(groups("pp=3,dp=2", "bf16", "6"), 2080 * kMiB);
  EXPECT_EQ(groups("dp=1", "bf16", "8"), 0);
  EXPECT_EQ(plan_of(model, "dp=8", {"--device", "host"})["memory"]["groups"], 0);
}

// All counts are those of transformers 5.27.1, for a model made from the same keys.
TEST_F(PlanOfConfig, TakesEachFamilysDefaults) {
  for (const auto& [type, count] : {std::pair<std::string, std::int64_t>{"gpt2", 124'439'808},
                                    {"llama", 6'738'415'616},
                                    {"mistral", 7'241'732'096},
                                    {"mixtral", 46'702'792'704},
                                    {"qwen2", 12'049'846'272},
                                    {"qwen2_moe", 14'315'784'192},
                                    {"qwen3", 12'049'461'248},
                                    {"qwen3_moe", 15'350'731'776}}) {
    folder.put("config.json", Keys{{"model_type", type}}.dump());
    const nlohmann::json plan = plan_of(folder.path(), "dp=2");
    EXPECT_EQ(plan["parameters"], count) << type;
    EXPECT_TRUE(mentions(plan["assumptions"].dump(), {"defaults of transformers", "vocab_size"}));
  }
}

TEST_F(PlanOfConfig, CountsTheParametersThatTransformersMakes) {
  EXPECT_EQ(parameters("llama"), 80784);
  EXPECT_EQ(parameters("llama", {{"attention_bias", true},
                                 {"mlp_bias", true},
                                 {"head_dim", 10},
                                 {"tie_word_embeddings", true}}),
            83504);
  // Mistral has no biases, whatever its config says.
  EXPECT_EQ(parameters("mistral", {{"attention_bias", true}, {"head_dim", nullptr}}), 80784);
  EXPECT_EQ(parameters("qwen2", {{"num_key_value_heads", nullptr}}), 93648);
  EXPECT_EQ(parameters("qwen3", {{"attention_bias", true}}), 455760);
  EXPECT_EQ(parameters("mixtral", {{"num_local_experts", 3}}), 173520);
  EXPECT_EQ(parameters("qwen2_moe", {{"num_experts", 6},
                                     {"moe_intermediate_size", 20},
                                     {"shared_expert_intermediate_size", 36},
                                     {"mlp_only_layers", {1}},
                                     {"qkv_bias", false}}),
            114624);
  for (const char* key : {"num_experts", "num_local_experts"}) {
    EXPECT_EQ(parameters("qwen3_moe", {{key, 6},
                                       {"num_experts_per_tok", 2},
                                       {"moe_intermediate_size", 20},
                                       {"decoder_sparse_step", 2}}),
              92944);
  }
  EXPECT_EQ(parameters("qwen3_moe", {{"num_experts", 0}}), 80848);
  EXPECT_EQ(
      parameters("gpt2", {{"n_inner", 50}, {"tie_word_embeddings", false}, {"n_positions", 7}}),
      68120);
}

TEST_F(PlanOfConfig, ReadsAConfigAsEditorsSaveIt) {
  const std::string saved =
      folder.put("my config.JSON",
                 "\xEF\xBB\xBF{\r\n\t\"model_type\": \"gpt2\",\r\n\t\"n_embd\": 768.0\r\n}\r\n");
  EXPECT_EQ(plan_of(saved, "dp=2")["parameters"], 124'439'808);
  EXPECT_TRUE(stops(folder.put("wide.json", std::string("\xFF\xFE{\0}\0", 6)), {"dp=2"},
                    {"wide.json", "save it as UTF-8"}));
}

TEST_F(PlanOfConfig, RefusesAConfigByItsCause) {
  const auto refuses = [&](const char* type, const Keys& more, const char* cause) {
    return stops(config(type, more), {"dp=2"}, {"config.json", cause});
  };
  const Keys none = Keys::object();
  EXPECT_TRUE(refuses("bert", none, "model_type \"bert\", but the known ones are gpt2, llama"));
  EXPECT_TRUE(refuses("\x1b[2J", none, "model_type \"\\x1b[2J\""));
  EXPECT_TRUE(refuses("llama", {{"model_type", nullptr}}, "no model_type"));
  EXPECT_TRUE(refuses("llava", {{"text_config", none}}, "save text_config as a file"));
  EXPECT_TRUE(refuses("llama", {{"quantization_config", none}}, "has quantization_config"));
  EXPECT_TRUE(refuses("llama", {{"hidden_size", "48"}}, "\"48\" for hidden_size"));
  EXPECT_TRUE(refuses("llama", {{"vocab_size", 1.5}}, "1.5 for vocab_size"));
  EXPECT_TRUE(refuses("llama", {{"num_attention_heads", 0}}, "0 for num_attention_heads"));
  EXPECT_TRUE(refuses("llama", {{"num_hidden_layers", 1'000'000'000}}, "from 1 to 10000"));
  EXPECT_TRUE(refuses("llama", {{"mlp_bias", "false"}}, "mlp_bias, which must be true or false"));
  EXPECT_TRUE(refuses("llama", {{"hidden_size", 50}}, "6 attention heads do not divide"));
  EXPECT_TRUE(refuses("llama", {{"num_key_value_heads", 4}}, "no multiple of num_key_value_heads"));
  EXPECT_TRUE(refuses("mixtral", {{"num_experts_per_tok", 9}}, "8 experts, but"));
  EXPECT_TRUE(refuses("qwen2_moe", {{"mlp_only_layers", 1}}, "must be a list of layers"));
  EXPECT_TRUE(refuses("gpt2", {{"n_embd", 96}}, "different values for n_embd and hidden_size"));
  EXPECT_TRUE(refuses("gpt2", {{"add_cross_attention", true}}, "has add_cross_attention"));
  EXPECT_TRUE(
      stops(folder.put("cut.json", "{\"model_type\":"), {"dp=2"}, {"broken JSON", "line 1"}));
  EXPECT_TRUE(
      stops(config("mixtral", {{"num_local_experts", 1 << 24}, {"intermediate_size", 1 << 24}}),
            {"dp=2"}, {"too many"}));
}

TEST_F(PlanOfConfig, CutsTheVocabularyAndWholeHeadsAndSaysWhatItLeft) {
  // Every part is a multiple of 32 elements, so there is no padding.
  const std::string model = config("llama", {{"hidden_size", 96}, {"intermediate_size", 120}});
  constexpr int kNorms = 9 * 96;
  constexpr int kQueriesAndOutputs = 4 * 2 * 96 * 96;
  constexpr int kKeysAndValues = 4 * 2 * 32 * 96;
  constexpr int kMlps = 4 * 3 * 120 * 96;
  const auto expect = [&](int tp, int attention, const std::vector<int>& uncut) {
    const nlohmann::json plan = plan_of(model, "tp=" + std::to_string(tp));
    const int vocabulary = 2 * ((101 + tp - 1) / tp) * 96;
    EXPECT_EQ(plan["memory"]["shards"], 4 * (vocabulary + (kMlps / tp) + attention + kNorms));
    std::vector<int> elements;
    for (const nlohmann::json& row : plan["uncut"]) elements.push_back(row["bytes"].get<int>() / 4);
    EXPECT_EQ(elements, uncut);
  };
  expect(1, kQueriesAndOutputs + kKeysAndValues, {});
  expect(2, (kQueriesAndOutputs + kKeysAndValues) / 2, {kNorms});
  expect(3, (kQueriesAndOutputs / 3) + kKeysAndValues, {kKeysAndValues, kNorms});
  expect(4, kQueriesAndOutputs + kKeysAndValues, {kQueriesAndOutputs, kKeysAndValues, kNorms});
  EXPECT_TRUE(mentions(execute({TOOL, "plan", model, "--mesh", "tp=4"}).out,
                       {"tp=4 does not divide 6 heads", "96.0 KiB", "2 key/value heads"}));

  EXPECT_EQ(plan_of(kTinyGpt2, "tp=3")["uncut"].size(), 1U);
  EXPECT_EQ(plan_of(kTinyGpt2, "tp=5")["uncut"][0]["parameters"], 3 * ((4 * 36 * 36) + (3 * 36)));
}

TEST_F(PlanOfConfig, DividesExpertsAlongEpAndShardsTheRestOverIt) {
  const std::string model = config("mixtral", {{"hidden_size", 96}, {"vocab_size", 128}});
  const auto bytes = [&](const char* mesh, const char* key) {
    return plan_of(model, mesh, {"--prefetch", "0"})["memory"][key].get<int>();
  };
  constexpr int kExperts = 4 * 8 * 3 * 80 * 96;
  constexpr int kDense = 4 * 25600;  // A layer's 25536 other elements, padded for 8 shards.
  EXPECT_EQ(bytes("dp=8", "gathered"), kDense + kExperts);
  EXPECT_EQ(bytes("dp=2,ep=4", "gathered"), kDense + (kExperts / 4));
  // Experts that no axis shards need no gather.
  EXPECT_EQ(bytes("ep=8", "gathered"), kDense);
  for (const char* mesh : {"dp=2,ep=4", "ep=8", "rep=2,ep=8"})
    EXPECT_EQ(bytes(mesh, "shards"), bytes("dp=8", "shards")) << mesh;
  const nlohmann::json plan = plan_of(model, "dp=2,ep=4,tp=2");
  EXPECT_EQ(plan["units"], 10);
  EXPECT_EQ(plan["uncut"].size(), 1U);
  EXPECT_EQ(plan["traffic"]["all_reduce"]["inside_nodes"], 0);

  EXPECT_TRUE(stops(model, {"ep=16"}, {"ep has 16 ranks", "only 8 experts"}));
  EXPECT_TRUE(stops("llama-8b", {"dp=2,ep=2"}, {"ep divides experts", "has none"}));
  EXPECT_EQ(plan_of("4x64", "dp=2,ep=1")["memory"], plan_of("4x64", "dp=2")["memory"]);
}

TEST_F(PlanOfConfig, GivesTheSamePlanAsTheWeights) {
  const std::string weights = put_mixtral_weights();
  const nlohmann::json expected = plan_of(config("mixtral", mixtral_keys), "dp=2,ep=2,tp=2");
  const nlohmann::json of_file = plan_of(weights, "dp=2,ep=2,tp=2");
  for (const char* key : {"parameters", "memory", "uncut", "schedule"})
    EXPECT_EQ(of_file[key], expected[key]) << key;
  EXPECT_TRUE(mentions(of_file["assumptions"].dump(), {"heads, which are unknown"}));
  EXPECT_EQ(plan_of(kTinyGpt2 / "config.json", "dp=2,tp=4", {"--seq", "8"})["memory"],
            plan_of(kTinyGpt2, "dp=2,tp=4", {"--seq", "8"})["memory"]);

  const std::string index = folder.put("weights.json", R"({"weight_map": {"w": "gone"}})");
  EXPECT_TRUE(stops(index, {"dp=2"}, {"gone"}));
}

TEST_F(PlanOfConfig, BesideWeightsServesOnlyWhereItFits) {
  put_mixtral_weights();
  config("mixtral", mixtral_keys);
  const int untied = plan_of(folder.path(), "dp=2")["parameters"];
  Keys tied = mixtral_keys;
  tied["tie_word_embeddings"] = true;
  config("mixtral", tied);
  EXPECT_EQ(plan_of(folder.path(), "dp=2")["parameters"], untied - (64 * 16));

  const Arguments with_batch = {"dp=2", "--seq", "8"};
  config("mixtral");
  EXPECT_TRUE(stops(folder.path(), with_batch, {"has 4 layers, but the weights have 1"}));
  config("novel");
  EXPECT_EQ(plan_of(folder.path(), "dp=2")["parameters"], untied);
  EXPECT_TRUE(stops(folder.path(), with_batch, {"needs the model's config", "\"novel\""}));

  config("mixtral");
  folder.put("model.safetensors", kLfsPointer);
  EXPECT_TRUE(stops(folder.path(), {"dp=2"}, {"Git LFS", "without the weights", "config.json"}));
}

TEST_F(PlanOfConfig, PrintsNamesFromFilesAsText) {
  const std::string file = folder.put(
      "odd.safetensors", safetensors(R"({"\u001b[2J\u009b.0.w":{"dtype":"F32","shape":[1],)"
                                     R"("data_offsets":[0,4]}})",
                                     "1234"));
  const Arguments command = {TOOL, "plan", file, "--mesh", "dp=2,tp=2"};
  for (const std::string& out :
       {execute(command).out, execute(command + Arguments{"--json"}).out}) {
    EXPECT_TRUE(mentions(out, {"no cut is known", "[2J"}));
    EXPECT_EQ(out.find_first_of("\x1b\x9b"), std::string::npos);
  }
}

TEST_F(PlanOfConfig, MakesEachStageAModelOfItsOwn) {
  const std::string model = config("llama", {{"tie_word_embeddings", true}});
  constexpr int kEmbedding = 101 * 48;
  constexpr int kLayer = 17760;
  const nlohmann::json plan = plan_of(model, "pp=3,dp=2");
  const nlohmann::json& stages = plan["stages"];
  ASSERT_EQ(stages.size(), 3U);
  EXPECT_EQ(plan["parameters"], kEmbedding + (4 * kLayer) + 48);
  EXPECT_EQ(stages[0]["parameters"], kEmbedding + (2 * kLayer));
  EXPECT_EQ(stages[1]["parameters"], kLayer);
  EXPECT_EQ(stages[2]["parameters"], kLayer + 48 + kEmbedding);
  EXPECT_EQ(stages[2]["first_layer"], 3);
  EXPECT_EQ(plan["memory"], stages[0]["memory"]);
  EXPECT_EQ(plan_of("6x1024", "pp=3,dp=2")["memory"]["build"],
            plan_of("2x1024", "dp=2")["memory"]["build"]);
  // With pp innermost, a stage has one rank on each node.
  EXPECT_EQ(
      plan_of(model, "dp=2,pp=2", {"--ranks-per-node", "2"})["traffic"]["total"]["inside_nodes"],
      0);

  const Arguments command = {TOOL,   "plan",  "llama-8b", "--mesh",
                             "pp=4", "--seq", "8192",     "--recompute"};
  EXPECT_TRUE(mentions(execute(command).out, {"24-31", "memory of a rank of stage 3"}));
  EXPECT_TRUE(
      ends_in_one_error(execute(command + Arguments{"--budget", "50G"}), {"of stage 3 needs"}));
  EXPECT_TRUE(stops(model, {"pp=5"}, {"5 stages", "only 4 layers"}));
}

// PyTorch 2.16 and transformers 5.27.1 on the CPU, in bf16: the most bytes that were alive beside
// the parameters and their gradients, in a forward and a backward pass.
TEST_F(PlanOfConfig, EstimatesActivationsCloseToPyTorchsPeak) {
  const auto expect = [&](const char* type, Keys keys, double peak, double recomputing) {
    keys.update({{"vocab_size", 1000},
                 {"hidden_size", 128},
                 {"intermediate_size", 448},
                 {"num_attention_heads", 4},
                 {"head_dim", 32}});
    const std::string model = config(type, keys);
    const auto estimate = [&](const Arguments& more) {
      const nlohmann::json memory =
          plan_of(model, "dp=1",
                  more + Arguments{"--device", "host", "--precision", "bf16", "--batch", "2",
                                   "--seq", "256"})["memory"];
      return memory["activations"].get<double>() + memory["logits"].get<double>();
    };
    EXPECT_NEAR(estimate({}) / peak, 1, 0.01) << type;
    EXPECT_NEAR(estimate({"--recompute"}) / recomputing, 1, 0.07) << type;
  };
  expect("llama", Keys::object(), 20'883'464, 8'253'448);
  expect("qwen3", Keys::object(), 23'291'912, 8'253'448);
  expect("mixtral", Keys::object(), 31'574'152, 9'240'616);
  expect("qwen2_moe",
         {{"num_experts", 8},
          {"num_experts_per_tok", 3},
          {"moe_intermediate_size", 64},
          {"shared_expert_intermediate_size", 256}},
         26'355'848, 8'253'448);
  expect("gpt2", Keys::object(), 23'347'208, 8'093'704);
  expect("gpt2", {{"resid_pdrop", 0}, {"activation_function", "gelu_pytorch_tanh"}}, 15'876'104,
         7'962'632);
}

TEST(PlanOfNewModes, Fp8HalvesTheGathersAndNodeShardsRemoveThoseOfBackward) {
  const auto crossing = [](const Arguments& flags) {
    return plan_of("24x4000000", "dp=16", flags)["traffic"]["gather"]["between_nodes"]
        .get<double>();
  };
  const double bf16 = crossing({"--precision", "bf16"});
  EXPECT_NEAR(crossing({"--precision", "fp8"}) / bf16, 0.5, 0.009);
  EXPECT_DOUBLE_EQ(crossing({"--precision", "bf16", "--reshard-within-node"}) / bf16, 24.0 / 46);
}

TEST(PlanOfNewModes, AnOffloadedOptimizerIsOutsideTheBudgetAndMuonsBuffersInside) {
  const Arguments flags = {"--precision", "bf16",     "--offload", "--prefetch",
                           "1",           "--budget", "12G"};
  const nlohmann::json adamw = plan_of("llama-8b", "dp=8", flags)["memory"];
  EXPECT_EQ(adamw["host"],
            adamw["offloaded"].get<std::size_t>() + adamw["optimizer"].get<std::size_t>());
  EXPECT_EQ(adamw["total"], adamw["build"].get<std::size_t>() + adamw["groups"].get<std::size_t>());
  // An outbox and an inbox, of an eighth of the layers' matrices each, and room for one of them.
  const double buffers =
      plan_of("llama-8b", "pp=1,dp=8", {"--optimizer", "muon"})["memory"]["muon_buffers"];
  EXPECT_NEAR(buffers / 4, (32 * 218103808.0 / 4) + (2 * 4096 * (14336.0 + 4096)), 1e7);
}

TEST_F(PlanOfConfig, CountsTheActivationsOfEachMicrobatchInFlight) {
  const std::string model = config("llama");
  // For one token in f32: two norms, attention and the MLP, of which tp cuts the last two.
  constexpr int kNorm = 12 * 48;
  constexpr int kCut = (8 * 64) + (4 * 6) + (16 * 80);
  const auto of_stages = [&](const char* mesh, const char* key, const Arguments& more = {}) {
    std::vector<int> bytes;
    const nlohmann::json plan = plan_of(model, mesh, more + Arguments{"--seq", "1"});
    for (const nlohmann::json& stage : plan["stages"]) bytes.push_back(stage["memory"][key]);
    return bytes;
  };
  const int layer = (2 * kNorm) + kCut;
  EXPECT_EQ(of_stages("pp=4", "activations"),
            std::vector({4 * layer, 3 * layer, 2 * layer, layer + kNorm}));
  EXPECT_EQ(of_stages("pp=4", "activations", {"--microbatches", "2"}),
            std::vector({2 * layer, 2 * layer, 2 * layer, layer + kNorm}));
  EXPECT_EQ(of_stages("pp=2", "activations", {"--recompute"})[0], (4 * 4 * 48) + layer + (8 * 80));
  EXPECT_EQ(of_stages("tp=2", "activations")[0], (9 * kNorm) + (4 * kCut / 2));
  EXPECT_EQ(of_stages("pp=2,tp=2", "logits"), std::vector({0, 16 * 51}));

  EXPECT_TRUE(stops(model, {"dp=2", "--batch", "4"}, {"--batch requires --seq"}));
  EXPECT_TRUE(stops(model, {"dp=2", "--seq", "0"}, {"--seq is \"0\""}));
  EXPECT_TRUE(stops("llama-8b", {"dp=2", "--seq", "9999999", "--batch", "9999999"}, {"too large"}));
  EXPECT_TRUE(stops("gpt2-124m", {"dp=2", "--seq", "2048"}, {"only 1024 positions"}));
  EXPECT_TRUE(stops("4x64", {"dp=2", "--seq", "8"}, {"needs the model's config"}));
}

}  // namespace
}  // namespace meshard::test
