// The programs in C and Fortran, the Poisson solver, the mixture of experts and the pipeline.

#include <cmath>
#include <cstring>
#include <regex>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

std::string output_of(int ranks, const Arguments& command) {
  const Outcome outcome = launch(ranks, command, {"MESHARD_GPU_STAGING_BYTES=65536"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

TEST(C, TheExampleFitsItsWeights) { EXPECT_EQ(output_of(3, {FIT}), "loss 0.6667\n"); }

TEST(C, AnAbortWithoutAContextEndsTheJob) {
  const Outcome outcome = launch(2, {FIT}, {"MESHARD_TIMEOUT=soon"});
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.err, {"error: ", "MESHARD_TIMEOUT"}));
}

TEST(ParallelExamples, LearnAsOneProcessDoes) {
  const auto losses_in = [](const std::string& output) {
    std::vector<double> losses;
    for (const std::string& line : lines_starting(output, "step "))
      losses.push_back(std::stod(line.substr(line.rfind(' '))));
    return losses;
  };
  for (const auto& [program, mesh] : {std::pair{EXPERTS, "dp=2,ep=2"}, {PIPELINE, "pp=2,dp=2"}}) {
    const std::vector<double> alone = losses_in(execute({program}).out);
    const std::vector<double> spread = losses_in(output_of(4, {program, mesh}));
    ASSERT_EQ(alone.size(), 3U);
    ASSERT_EQ(spread.size(), 3U);
    EXPECT_LT(alone[2], alone[0] / 2) << mesh;
    for (std::size_t line = 0; line < 3; ++line)
      EXPECT_NEAR(spread[line], alone[line], 2e-4) << mesh;
  }
}

// Of 8 ranks each has a corner of the cube, and 5 cut it unevenly.
constexpr int kPoissonCells = 9;

Arguments poisson(int steps) {
  return {POISSON, "--cells", std::to_string(kPoissonCells), "--steps", std::to_string(steps)};
}

/// One of the solver's vectors, from a step of its series.
std::vector<double> saved_vector(const std::filesystem::path& step, const std::string& name) {
  const std::string file = read_file(step / "cg/model.safetensors");
  std::uint64_t header = 0;
  std::memcpy(&header, file.data(), sizeof(header));
  const std::size_t offsets =
      file.find('[', file.find("data_offsets", file.find('"' + name + '"')));
  std::vector<double> values(std::size_t{kPoissonCells} * kPoissonCells * kPoissonCells);
  const std::string bytes =
      file.substr(sizeof(header) + header + std::stoul(file.substr(offsets + 1)),
                  values.size() * sizeof(double));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

/// The norm of b - Au, which the solver itself only follows by a recurrence.
double true_residual(const std::vector<double>& b, const std::vector<double>& u) {
  double squares = 0;
  for (std::size_t cell = 0; cell < u.size(); ++cell) {
    double residual = b[cell] - (6 * u[cell]);
    for (std::size_t stride = 1; stride < u.size(); stride *= kPoissonCells) {
      const std::size_t along = cell / stride % kPoissonCells;
      if (along > 0) residual += u[cell - stride];
      if (along + 1 < kPoissonCells) residual += u[cell + stride];
    }
    squares += residual * residual;
  }
  return std::sqrt(squares);
}

TEST(Poisson, PrintsTheSameResidualsOnAnyRanksAndAfterARestart) {
  const std::string alone = output_of(1, poisson(30));
  EXPECT_EQ(lines_starting(alone, "step ").size(), 30);
  for (const int ranks : {2, 5, 8}) EXPECT_EQ(output_of(ranks, poisson(30)), alone) << ranks;

  const Scratch series;
  std::string printed = output_of(8, poisson(12) + Arguments{"--save", series.path()});
  printed +=
      output_of(5, poisson(20) + Arguments{"--resume", series.path(), "--save", series.path()});
  printed += output_of(2, poisson(30) + Arguments{"--resume", series.path()});
  EXPECT_EQ(printed, alone);
}

TEST(Poisson, SolvesItsEquation) {
  const Scratch series;
  const Arguments saving = {"--save", series.path()};
  // Before the first step, the residual is the right-hand side.
  EXPECT_EQ(output_of(1, poisson(0) + saving), "");
  const std::vector<double> b = saved_vector(series.path() / "step-0", "residual");
  const std::vector<std::string> lines = lines_starting(output_of(2, poisson(40) + saving), "");
  ASSERT_EQ(lines.size(), 40);
  double residual = 0;
  for (std::size_t step = 1; step <= lines.size(); ++step) {
    const std::string start = "step " + std::to_string(step) + " residual ";
    ASSERT_TRUE(std::regex_match(lines[step - 1], std::regex(start + R"(\d\.\d{16}e[-+]\d\d)")))
        << lines[step - 1];
    residual = std::stod(lines[step - 1].substr(start.size()));
  }
  EXPECT_LT(residual, 1e-6 * true_residual(b, std::vector<double>(b.size())));
  EXPECT_NEAR(true_residual(b, saved_vector(series.path() / "step-40", "solution")), residual,
              1e-12);
}

TEST(Poisson, StopsWhenNoResidualIsLeft) {
  EXPECT_EQ(output_of(3, {POISSON, "--cells", "1"}), "step 1 residual 0.0000000000000000e+00\n");
}

TEST(Poisson, RefusesBadOptions) {
  EXPECT_TRUE(ends_in_one_error(launch(2, {POISSON, "--cells", "0"}), {"--cells", "not in range"}));
  EXPECT_TRUE(ends_in_one_error(launch(2, {POISSON, "--steps", "many"}), {"--steps", "many"}));
  EXPECT_TRUE(ends_in_one_error(launch(2, {POISSON, "--sells"}), {"not expected: --sells"}));
}

TEST(Poisson, RefusesASeriesThatIsMissingOrOfAnotherCube) {
  const Scratch scratch;
  const std::string series = scratch.path() / "run";
  const Arguments resume = poisson(5) + Arguments{"--resume", series};
  EXPECT_TRUE(ends_in_one_error(launch(2, resume), {series, "has no step to resume from"}));
  output_of(1, {POISSON, "--cells", "4", "--steps", "1", "--save", series});
  EXPECT_TRUE(ends_in_one_error(launch(2, resume), {"[4, 4, 4], but [9, 9, 9] is needed"}));
}

#ifdef HEAT
TEST(Fortran, TheModulePassesItsChecks) {
  for (const int ranks : {1, 2, 3, 6}) {
    const Scratch scratch;
    EXPECT_EQ(output_of(ranks, {FORTRAN_TEST, scratch.path()}), "");
  }
}

TEST(Fortran, GroupsAndRequestsPassTheirChecks) {
  EXPECT_EQ(output_of(3, {FORTRAN_REQUESTS_TEST}), "");
}

TEST(Fortran, HalosAndStatisticsPassTheirChecks) {
  for (const int ranks : {1, 2, 4, 6}) EXPECT_EQ(output_of(ranks, {FORTRAN_SIMULATION_TEST}), "");
}

TEST(Fortran, ScansSlicesAndTagsPassTheirChecks) {
  for (const int ranks : {1, 2, 5}) EXPECT_EQ(output_of(ranks, {FORTRAN_VARIANTS_TEST}), "");
}

TEST(Fortran, TheExampleRestartsOnOtherRankCounts) {
  const Scratch alone;
  const Scratch shared;
  // Of 7 ranks, the last has no rows.
  int step = 0;
  for (const int ranks : {2, 7, 3}) {
    const std::string printed = output_of(ranks, {HEAT, shared.path()});
    EXPECT_TRUE(mentions(printed, {"step " + std::to_string(step += 50) + ":"}));
    EXPECT_EQ(printed, output_of(1, {HEAT, alone.path()}));
  }
  EXPECT_EQ(read_file(shared.path() / "step-150/plate/model.safetensors"),
            read_file(alone.path() / "step-150/plate/model.safetensors"));
}

TEST(Fortran, AFailureWithoutStatEndsTheJobWithOneMessage) {
  Scratch scratch;
  EXPECT_TRUE(ends_in_one_error(launch(3, {HEAT, scratch.put("file", "text")}), {"file"}));
}

TEST(Fortran, AnArrayOfAssumedSizeIsRefused) {
  const Scratch scratch;
  EXPECT_TRUE(ends_in_one_error(launch(2, {FORTRAN_TEST, scratch.path(), "assumed-size"}),
                                {"assumed size needs bounds"}));
}
#endif

#ifdef PARTICLES
TEST(Particles, KeepTheirChargeAndRestartOnOtherRankCounts) {
  const Scratch alone;
  const Scratch shared;
  int step = 0;
  for (const int ranks : {4, 5, 2}) {
    const std::string printed = output_of(ranks, {PARTICLES, shared.path()});
    EXPECT_EQ(printed, output_of(1, {PARTICLES, alone.path()}));
    for (const std::string& line : lines_starting(printed, ""))
      EXPECT_TRUE(mentions(line, {"step " + std::to_string(++step) + ": charge 3000.0, at most "}));
  }
  EXPECT_EQ(step, 30);
}

TEST(Particles, NeedAFolder) {
  EXPECT_TRUE(ends_in_one_error(launch(2, {PARTICLES}), {"usage: meshard-particles FOLDER"}));
}
#endif

#ifdef SIMULATED_FORTRAN_TEST
TEST(Fortran, TensorsAndCheckpointsWorkOnGpus) {
  const Scratch scratch;
  EXPECT_EQ(output_of(3, {SIMULATED_FORTRAN_TEST, scratch.path(), "cuda"}), "");
}

TEST(Fortran, GroupsAndRequestsWorkOnGpus) {
  EXPECT_EQ(output_of(2, {SIMULATED_FORTRAN_REQUESTS_TEST, "cuda"}), "");
}

TEST(Fortran, HalosAndStatisticsWorkOnGpus) {
  EXPECT_EQ(output_of(3, {SIMULATED_FORTRAN_SIMULATION_TEST, "cuda"}), "");
}

TEST(Fortran, ScansAndSlicesWorkOnGpus) {
  EXPECT_EQ(output_of(3, {SIMULATED_FORTRAN_VARIANTS_TEST, "cuda"}), "");
}
#endif

}  // namespace
}  // namespace meshard::test
