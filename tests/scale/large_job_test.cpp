// The messages of a rank in a job of 16,384.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "comm/algorithms/inter_node/pairwise.hpp"
#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/group_channel.hpp"
#include "scale/calls.hpp"
#include "scale/simulated_node.hpp"

namespace meshard::test {
namespace {

constexpr int kRanks = 16'384;
constexpr std::size_t kLog = 14;

/// The parameter is the number of ranks on a node.
class LargeJob : public testing::TestWithParam<int> {
 protected:
  /// Returns the messages of the node's rank that sends the most.
  std::vector<Mirror::Sent> run(const std::function<detail::Call(int)>& call_of) {
    node.run(call_of);
    std::vector<Mirror::Sent> most;
    for (int rank = 0; rank < GetParam(); ++rank) {
      if (const std::vector sent = Mirror::take_sent(rank); sent.size() > most.size()) most = sent;
    }
    return most;
  }

  std::vector<Mirror::Sent> run(Collective collective, std::size_t count) {
    // In a Mirror, every node would be a root that sends, so such a root lies on another node.
    const bool root_sends =
        collective == Collective::broadcast || collective == Collective::scatter;
    return run([&](int rank) {
      return call_on(collective, rank, kRanks, count, input, output, root_sends ? kRanks - 1 : 0);
    });
  }

  SimulatedNode node{GetParam(), kRanks / GetParam()};
  std::size_t levels = std::bit_width(static_cast<unsigned>(kRanks / GetParam()) - 1);
  std::vector<int> input = std::vector(std::size_t{1} << 20, 1);
  std::vector<int> output = input;
};

TEST_P(LargeJob, AShortSumTakesOneMessageForEachLevelOfTheNodesTree) {
  EXPECT_EQ(run(Collective::all_reduce, 64).size(), levels);
  EXPECT_EQ(output[63], kRanks);
  EXPECT_EQ(run([](int /*rank*/) { return detail::Call(); }).size(), levels);
}

TEST_P(LargeJob, EveryShortCallTakesLogarithmicallyManyMessages) {
  for (const Collective collective : kEvenCollectives) {
    const std::size_t messages = run(collective, 2).size();
    EXPECT_GE(messages, levels) << name_of(collective);
    EXPECT_LE(messages, 3 * kLog) << name_of(collective);
  }
}

TEST_P(LargeJob, ALongSumKeepsItsMessagesLong) {
  input.assign(std::size_t{1} << 22, 1);
  output = input;
  node.run([&](int rank) {
    return call_on(Collective::all_reduce, rank, kRanks, input.size(), input, output);
  });
  std::vector sent = Mirror::take_sent(GetParam() - 1);
  ASSERT_FALSE(sent.empty());
  std::ranges::sort(sent, {}, &Mirror::Sent::bytes);
  // 16,384 nodes have only 1 KiB of these 16 MiB each.
  EXPECT_GE(sent[sent.size() / 2].bytes, GetParam() == 1 ? 1024U : 8192U);
  EXPECT_EQ(output.back(), kRanks);
}

INSTANTIATE_TEST_SUITE_P(, LargeJob, testing::Values(1, 8, 128), testing::PrintToStringParamName());

class OneOfALargeJob : public testing::Test, detail::WaitPolicy {
  void wait_until(std::string_view what, const std::function<bool()>& done,
                  int /*peer*/) const override {
    ASSERT_TRUE(done()) << what;
  }
  [[nodiscard]] Error report(const Error& error) const override { return error; }
  [[nodiscard]] const std::string& label() const override { return label_; }

  static std::vector<int> all_ranks() {
    std::vector<int> ranks(kRanks);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  std::string label_ = "world";
  Mirror mirror_{kRanks};

 protected:
  [[nodiscard]] detail::Members one_to_a_node() const {
    detail::Topology topology;
    topology.node_of = channel.ranks();
    topology.local_rank_of.resize(kRanks);
    return {"world", channel.ranks(), topology};
  }

  detail::GroupChannel channel{std::make_shared<detail::Endpoint>(mirror_.comm(), mirror_.comm()),
                               std::make_shared<detail::TagRanges>(32'767), 0, all_ranks()};

  detail::Bootstrap setup{channel, *this};
};

TEST_F(OneOfALargeJob, AVoteIsAReductionInShortMessages) {
  for (const std::function<void()>& vote : std::initializer_list<std::function<void()>>{
           [&] { EXPECT_TRUE(setup.all("a vote", true)); },
           [&] { EXPECT_EQ(setup.all_reduce_sum("a vote", {1})[0], kRanks); },
           [&] { setup.agree("a vote", std::string(10'000, 'x')); },
           [&] { setup.all_or_none("a vote", [] {}); }}) {
    vote();
    const std::vector sent = Mirror::take_sent(0);
    ASSERT_EQ(sent.size(), kLog);
    EXPECT_LE(std::ranges::max(sent, {}, &Mirror::Sent::bytes).bytes, 128U);
  }
}

TEST_F(OneOfALargeJob, TextsForAFewPeersTakeFewMessagesAndBytes) {
  const std::string text(1000, 'x');
  const detail::Bootstrap::Texts got =
      setup.all_to_all("a plan", {{1, text}, {300, text}, {kRanks - 1, text}});
  EXPECT_FALSE(got.empty());
  std::size_t bytes = 0;
  const std::vector sent = Mirror::take_sent(0);
  for (const Mirror::Sent& each : sent) bytes += each.bytes;
  EXPECT_EQ(sent.size(), 2 * kLog);
  EXPECT_LE(bytes, 3 * kLog * text.size());
}

TEST_F(OneOfALargeJob, NoMessageOutgrowsAnIntAtTheLargestChunkSize) {
  const detail::NetworkPlan plan(one_to_a_node(), std::size_t{1} << 28, /*has_fast_network=*/true);
  // A step of Bruck's algorithm sends a quarter of its memory.
  EXPECT_LE(std::max({plan.messages.longest, plan.messages.longest_one_way, plan.first_step_bytes,
                      plan.window_bytes / 4}),
            std::size_t{1} << 30);
}

class AllToAllV : public OneOfALargeJob {
 protected:
  /// Gives each peer so many staged messages, and returns the messages' receivers.
  std::vector<int> receivers(const std::vector<int>& peers, std::size_t messages) {
    const detail::Members members = one_to_a_node();
    const detail::NetworkPlan plan(members, 65'536, /*has_fast_network=*/true);
    std::vector<std::size_t> starts(kRanks + 1);
    for (const int peer : peers) starts[peer + 1] = messages * plan.cell_bytes / sizeof(int);
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int> input(starts.back(), 7);
    std::vector<int> output(starts.back());
    detail::Call call{.collective = Collective::all_to_all_v,
                      .input = input,
                      .output = output,
                      .input_starts = starts.data(),
                      .output_starts = starts.data()};
    call.sign(0, kRanks, {});

    detail::Pairwise pairwise(nullptr, members, channel, plan, detail::StorePolicy(0));
    std::vector<std::byte> memory(detail::Pairwise::memory_bytes(plan));
    detail::CoroutineRunner runner;
    runner.start([&] { return pairwise.run(call, {}, memory); });
    while (runner.busy()) runner.resume();
    EXPECT_EQ(output, input);
    std::vector<int> reached;
    for (const Mirror::Sent& each : Mirror::take_sent(0)) reached.push_back(each.to);
    return reached;
  }
};

// As in a halo exchange or a redistribution. Before it, the ranks agree as in a short call.
TEST_F(AllToAllV, ReachesOnlyTruePeers) {
  EXPECT_EQ(receivers({1, 300, 5000}, 1), (std::vector{1, 300, 5000}));
}

TEST_F(AllToAllV, ServesAFewPeersInTurn) {
  EXPECT_EQ(receivers({1, 2, 4, 5, 6}, 2), (std::vector{1, 2, 4, 1, 2, 4, 5, 6, 5, 6}));
}

TEST(PairOfNodes, SendsUpTo32KiBInMessagesThatNeedNoHandshake) {
  SimulatedNode node(1, 2);
  std::vector<int> input(8192);
  std::iota(input.begin(), input.end(), 0);
  std::vector<int> output(2 * input.size());
  node.run([&](int rank) {
    return call_on(Collective::all_gather, rank, 2, input.size(), input, output);
  });
  EXPECT_TRUE(std::ranges::equal(std::span(output).subspan(input.size()), input));
  const std::vector sent = Mirror::take_sent(0);
  EXPECT_EQ(sent.size(), 9U);
  EXPECT_LE(std::ranges::max(sent, {}, &Mirror::Sent::bytes).bytes, 4000U);
}

}  // namespace
}  // namespace meshard::test
