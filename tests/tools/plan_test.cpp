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

}  // namespace
}  // namespace meshard::test
