#include <set>

#include "bench/selftest/binding.hpp"
#include "bench/selftest/links.hpp"
#include "support/errors.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

void expect_pass(const std::string& program, const Arguments& flags, const Arguments& settings) {
  const Outcome outcome = launch(4, Arguments{program, "selftest"} + flags,
                                 settings + Arguments{"MESHARD_PRETEND_NODES=0,1,1,2"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"looked at 4 ranks", "3 between 3 nodes carried their data",
                                     "all_to_all_v      ok", "barrier           ok", "passed in"}));
}

TEST(Selftest, ChecksEachCollectiveAndEachLink) { expect_pass(BENCH, {}, {}); }

#ifdef SIMULATED_BENCH
TEST(Selftest, AlsoOnGpus) {
  expect_pass(SIMULATED_BENCH, {"--device", "cuda"}, {"MESHARD_GPU_STAGING_BYTES=1048576"});
}
#endif

TEST(Selftest, PairsAllNodesOnce) {
  for (int nodes = 1; nodes <= 9; ++nodes) {
    std::multiset<std::pair<int, int>> met;
    for (int round = 0; round < bench::rounds_among(nodes); ++round) {
      for (int node = 0; node < nodes; ++node) {
        const int partner = bench::partner_in_round(node, round, nodes);
        EXPECT_EQ(bench::partner_in_round(partner, round, nodes), node);
        if (node < partner) met.emplace(node, partner);
      }
    }
    EXPECT_EQ(std::ssize(met), nodes * (nodes - 1) / 2);
    EXPECT_EQ(std::set(met.begin(), met.end()).size(), met.size());
  }
}

TEST(Selftest, WarnsOfPoorBinding) {
  EXPECT_TRUE(bench::binding_warnings({{"a", {0}}, {"a", {1}}, {"b", {0, 1}, 2}}).empty());
  const std::vector<std::string> warnings = bench::binding_warnings(
      {{"a", {0}}, {"a", {0}}, {"a", {2}}, {"b", {0, 1}, 2}, {"b", {0, 1}, 2}, {"b", {1}}});
  ASSERT_EQ(warnings.size(), 2U);
  EXPECT_TRUE(
      mentions(warnings[0], {"on host a, ranks 0-1 share 1 core, and likewise on 1 other host"}));
  EXPECT_TRUE(mentions(warnings[1], {"on host b, ranks 3-4 may move between NUMA nodes"}));
}

TEST(Selftest, WarnsOfSlowAndUnreachedLinks) {
  bench::LinkSurvey survey{
      .hosts = {"a", "b", "c", "d"},
      .links = {
          {0, 1, 2, 10}, {0, 2, 3, 9}, {1, 2, 2, 11}, {0, 3, 4, 10}, {1, 3, 2, 10}, {2, 3, 2, 10}}};
  EXPECT_TRUE(bench::link_warnings(survey).empty());
  survey.links.pop_back();
  survey.links[3].microseconds = 50;
  survey.links[4].gigabytes_a_second = 1;
  const std::vector<std::string> warnings = bench::link_warnings(survey);
  ASSERT_EQ(warnings.size(), 4U);
  EXPECT_TRUE(mentions(warnings[0], {"nodes 0 (host a) and 3 (host d) is slow: 50.0 us"}));
  EXPECT_TRUE(mentions(warnings[2], {"node 3 (host d) has 2 of them"}));
  EXPECT_TRUE(mentions(warnings[3], {"only 5 of the 6 links"}));
}

}  // namespace
}  // namespace meshard::test
