// Each fault of one rank, at several rank counts and places: the job ends in time and names it.

#include <fmt/core.h>

#include <chrono>
#include <filesystem>
#include <future>
#include <map>
#include <regex>

#include "support/errors.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

constexpr std::chrono::seconds kDeadline{3};
constexpr std::chrono::seconds kTimeToEnd{5};

struct Place {
  std::string name;
  std::string program;
  Arguments settings;
};

std::vector<Place> places() {
  return {
      {"OneNode", FAULTY_JOB, {}},
      {"AcrossNodes", FAULTY_JOB, {"MESHARD_PRETEND_NODES=0,1,1,0,2,2"}},
#ifdef SIMULATED_FAULTY_JOB
      {"SimulatedGpu", SIMULATED_FAULTY_JOB, {}},
#endif
  };
}

struct Ending {
  Outcome outcome;
  std::chrono::duration<double> after_the_fault{};
};

std::string printed_after(const Outcome& outcome, const std::string& label) {
  const std::vector<std::string> lines = lines_starting(outcome.out, label);
  return lines.empty() ? "0" : lines[0].substr(label.size());
}

class Faults : public testing::TestWithParam<std::tuple<Place, int>> {
 protected:
  [[nodiscard]] Ending run(const std::string& fault) const {
    Ending ending{
        launch(ranks, {place.program, fault, std::to_string(culprit)},
               place.settings + Arguments{fmt::format("MESHARD_TIMEOUT={}", kDeadline.count())})};
    ending.after_the_fault =
        std::chrono::steady_clock::now().time_since_epoch() -
        std::chrono::steady_clock::duration(std::stoll(printed_after(ending.outcome, "fault at ")));
    return ending;
  }

  /// Both sides of call 2, each with its line, and the culprit on the odd one.
  void expect_mismatch(const Outcome& outcome, const std::string& odd_call) const {
    EXPECT_TRUE(ends_in_one_error(outcome, {"group \"world\"", "disagree on call 2",
                                            "all_reduce (sum) of 8 f32 (faulty_job.cpp:"}));
    const std::regex side(fmt::format(
        R"(rank {} (\(host [^)]*\) )?calls {} \(faulty_job.cpp:\d+\))", culprit, odd_call));
    EXPECT_TRUE(std::regex_search(outcome.err, side)) << outcome.err;
  }

  void expect_mpirun_names_it(const Outcome& killed) const {
    EXPECT_NE(killed.status, 0);
    // MPICH names the host, and whichever of its processes comes first.
    const std::regex name(fmt::format("rank {} |PID [0-9]+ RUNNING AT ", culprit));
    EXPECT_TRUE(std::regex_search(killed.out + killed.err, name)) << killed.out << killed.err;
  }

  Place place = std::get<0>(GetParam());
  int ranks = std::get<1>(GetParam());
  /// The first of 2, the middle of 3, and the second on its node of 6.
  int culprit = (ranks / 2) - (ranks == 2 ? 1 : 0);
};

TEST_P(Faults, EndInTimeAndNameTheRank) {
  // Side by side, since they mostly sleep.
  std::map<std::string, std::future<Ending>> running;
  for (const char* fault :
       {"stopped", "killed", "returns", "throws", "skips", "swaps", "miscounts", "slow"}) {
    running[fault] = std::async(std::launch::async, [this, fault] { return run(fault); });
  }
  std::map<std::string, Outcome> outcomes;
  for (auto& [fault, job] : running) {
    const Ending ending = job.get();
    EXPECT_LE(ending.after_the_fault, kDeadline + kTimeToEnd) << fault << ending.outcome.err;
    RecordProperty(fault, fmt::format("{:.1f} s", ending.after_the_fault.count()));
    for (const std::string& line : lines_starting(ending.outcome.out, "maps ")) {
      const std::string file = line.substr(5);
      // MPICH's MPI_Init makes this one, and leaves it after any job that is killed.
      if (file.starts_with("/dev/shm/mpich_shm_")) std::filesystem::remove(file);
      EXPECT_FALSE(std::filesystem::exists(file)) << fault << " has left " << file;
    }
    outcomes[fault] = ending.outcome;
  }

  const std::string named = fmt::format("rank {} (host ", culprit);
  const std::string absent = "did not arrive at call 2";
  EXPECT_TRUE(ends_in_one_error(outcomes["stopped"], {named, absent, "it gave no answer"}));
  EXPECT_TRUE(
      ends_in_one_error(outcomes["returns"], {named, "is ending its context, after call 1"}));
  EXPECT_TRUE(ends_in_one_error(outcomes["throws"],
                                {fmt::format("error: rank {}: the user's own error", culprit)}));
  expect_mpirun_names_it(outcomes["killed"]);
  expect_mismatch(outcomes["skips"], "all_gather of 2 f32");
  expect_mismatch(outcomes["swaps"], "all_gather of 2 f32");
  expect_mismatch(outcomes["miscounts"], R"(all_reduce \(sum\) of 9 f32)");
  EXPECT_EQ(outcomes["slow"].status, 0);
  EXPECT_EQ(outcomes["slow"].err, "");
}

INSTANTIATE_TEST_SUITE_P(, Faults,
                         testing::Combine(testing::ValuesIn(places()), testing::Values(2, 3, 6)),
                         [](const auto& each) {
                           return std::get<0>(each.param).name +
                                  std::to_string(std::get<1>(each.param));
                         });

}  // namespace
}  // namespace meshard::test
