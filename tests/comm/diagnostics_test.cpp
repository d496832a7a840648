// What a report says about thousands of ranks, none of which need run.

#include "comm/diagnostics/diagnosis.hpp"

#include <fmt/core.h>
#include <numeric>
#include <random>
#include <set>

#include "comm/diagnostics/control_channel.hpp"
#include "support/errors.hpp"

namespace meshard::detail {
namespace {

using test::mentions;

TEST(RankSet, AgreesWithAPlainSet) {
  std::mt19937 random(8);
  const auto draw = [&] {
    std::set<int> ranks;
    for (int count = static_cast<int>(random() % 40); count > 0; --count) {
      ranks.insert(static_cast<int>(random() % 40));
    }
    return std::vector(ranks.begin(), ranks.end());
  };
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<int> first = draw();
    const std::vector<int> second = draw();
    std::array<std::vector<int>, 3> expected;
    std::ranges::set_union(first, second, std::back_inserter(expected[0]));
    std::ranges::set_intersection(first, second, std::back_inserter(expected[1]));
    std::ranges::set_difference(first, second, std::back_inserter(expected[2]));
    EXPECT_EQ(RankSet::of(first) | RankSet::of(second), RankSet::of(expected[0]));
    EXPECT_EQ((RankSet::of(first) & RankSet::of(second)).ranks(), expected[1]);
    EXPECT_EQ((RankSet::of(first) - RankSet::of(second)).ranks(), expected[2]);
    EXPECT_EQ(RankSet::of(first).size(), std::ssize(first));
  }
}

TEST(RankSet, FoldsThousandsIntoFewWords) {
  EXPECT_EQ(RankSet::only(3).describe(), "rank 3");
  EXPECT_EQ((RankSet::below(16384) - RankSet::only(7)).describe(), "ranks 0-6, 8-16383");
  std::vector<int> strided;
  std::vector<int> squares;
  for (int index = 0; index < 2048; ++index) {
    strided.push_back(3 + (8 * index));
    squares.push_back(index * index);
  }
  EXPECT_EQ(RankSet::of(strided).describe(), "ranks 3-16379 in steps of 8");
  EXPECT_LT(RankSet::of(squares).describe().size(), 200U);
}

TEST(Gossip, ReachesAllRanksAroundADeadNode) {
  constexpr int kRanks = 4096;
  std::set<int> reached = {0};
  std::vector<int> front = {0};
  int hops = 0;
  for (; !front.empty(); ++hops) {
    for (const int rank : std::exchange(front, {})) {
      for (const int partner : gossip_partners(rank, kRanks)) {
        if ((partner == 0 || partner > 128) && reached.insert(partner).second)
          front.push_back(partner);
      }
    }
  }
  EXPECT_EQ(reached.size(), kRanks - 128U);
  EXPECT_LE(hops, 12);
}

/// One rank's recorder, and its calls on a group of all.
struct RecordedRank {
  explicit RecordedRank(std::vector<int> ranks = {0, 1})
      : scope(recorder.make_scope(1, "group \"dp\"", std::move(ranks), Seconds(600))) {}

  Record& begin(std::size_t count) {
    static float value = 0;
    TrackedCall call{{.collective = Collective::all_reduce,
                      .input = {&value, count},
                      .output = {&value, count}}};
    call.number = ++made;
    call.sign(0, static_cast<int>(scope->ranks.size()), call.site);
    Record& record = recorder.add(*scope, call);
    FlightRecorder::start(record);
    return record;
  }
  void make(std::size_t count) { recorder.finish(begin(count), {}); }

  Trace trace;
  FlightRecorder recorder{trace};
  std::shared_ptr<Scope> scope;
  std::uint64_t made = 0;
};

TEST(FlightRecorder, KeepsTheLastFewHundredAndAllThatArePending) {
  RecordedRank rank;
  Record& stuck = rank.begin(5);
  for (int call = 0; call < 1000; ++call) rank.make(7);
  const FlightRecorder::Snapshot snapshot = rank.recorder.snapshot();
  EXPECT_EQ(snapshot.total, 1001U);
  ASSERT_EQ(snapshot.entries.size(), FlightRecorder::kKept + 1);
  EXPECT_TRUE(mentions(list_entries(snapshot.entries),
                       {"running call 1 on group \"dp\", all_reduce (sum) of 5 f32, 20 B, blocking",
                        "done    call 746 on", "done    call 1001 on"}));
  rank.recorder.finish(stuck, {});
  EXPECT_EQ(rank.recorder.snapshot().entries.size(), FlightRecorder::kKept);
}

/// 16,384 ranks, eight to a host. Rank 0 waits in call 2.
class LargeJob : public testing::Test {
 protected:
  static constexpr int kRanks = 16384;

  static std::vector<int> everyone() { return RankSet::below(kRanks).ranks(); }

  LargeJob() {
    for (int rank = 0; rank < kRanks; ++rank) topology.node_of.push_back(rank / 8);
    for (int node = 0; node < kRanks / 8; ++node)
      topology.host_of_node.push_back(fmt::format("n{}", node));
    for (RecordedRank* each : {&usual, &odd}) each->make(7);
    awaited = usual.begin(8).operation;
    question.add(Fact::about(awaited, Fact::Kind::asks_for_call), RankSet::only(0));
  }

  /// The odd ranks answer as `odd` does, or not at all.
  Diagnosis diagnose_with(const RankSet& odd_ranks, bool they_answer) {
    StatusReport report;
    for (int rank = 0; rank < kRanks; ++rank) {
      const bool is_odd = !(odd_ranks & RankSet::only(rank)).empty();
      if (is_odd && !they_answer) continue;
      StatusReport own = question;
      own.answer(rank, kRanks, is_odd ? odd.recorder : usual.recorder);
      report.merge(StatusReport::decode(own.encode()));
    }
    EXPECT_LT(report.encode().size(), 1000U);
    return diagnose(report, {.operation = awaited, .within = " within 600 s"}, topology, kRanks);
  }

  Topology topology;
  RecordedRank usual{everyone()};
  RecordedRank odd{everyone()};
  Operation awaited;
  StatusReport question;
};

TEST_F(LargeJob, NamesHostsThatAreDown) {
  const Diagnosis diagnosis = diagnose_with(RankSet({{16, 23}, {8000, 8031}}), false);
  EXPECT_EQ(diagnosis.verdict,
            "ranks 16-23, 8000-8031 (hosts n2, n1000, n1001 and 2 more) did not arrive at call 2 "
            "within 600 s; each gave no answer, so it is stopped, dead or busy outside meshard");
  EXPECT_TRUE(
      mentions(diagnosis.table, {"ranks 0-15, 24-7999, 8032-16383", "each waits in call 2"}));
}

TEST_F(LargeJob, SaysWhatTheAbsentRankDidLast) {
  EXPECT_EQ(diagnose_with(RankSet::only(9001), true).verdict,
            "rank 9001 (host n1125) did not arrive at call 2 within 600 s; it is outside meshard, "
            "after call 1 on group \"dp\", all_reduce (sum) of 7 f32");
}

TEST_F(LargeJob, FindsTheOneThatDisagrees) {
  odd.begin(9);
  const Diagnosis diagnosis = diagnose_with(RankSet::only(9001), true);
  EXPECT_TRUE(diagnosis.is_mismatch);
  EXPECT_TRUE(
      mentions(diagnosis.verdict, {"disagree on call 2: ranks 0-9000, 9002-16383",
                                   "but rank 9001 (host n1125) calls all_reduce (sum) of 9 f32"}));
}

TEST(StatusReport, RefusesALetterThatIsCutShort) {
  StatusReport report;
  report.add({.text = "has made no call"}, RankSet::only(1));
  const std::string encoded = report.encode();
  EXPECT_TRUE(test::fails(ErrorCode::mpi, {"is not meshard's"},
                          [&] { StatusReport::decode(encoded.substr(0, encoded.size() - 1)); }));
}

}  // namespace
}  // namespace meshard::detail
