// Runs the programs of saving_job.cpp.

#include <gtest/gtest.h>

#include "checkpoint/files/verify.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

class Endings : public testing::TestWithParam<const char*> {
 protected:
  Outcome run(const std::string& name, int ranks = 3) {
    remove_all(path);
    return launch(ranks, {GetParam(), name, path}, {"MESHARD_GPU_STAGING_BYTES=65536"});
  }

  [[nodiscard]] bool is_saved() const {
    detail::ProgressLine quiet(nullptr, {});
    return exists(path) && detail::find_damage(path, detail::read_manifest(path), quiet).empty();
  }

  Scratch folder;
  std::filesystem::path path = folder.path() / "c";
};

TEST_P(Endings, ASaveOutlivesAnException) {
  for (const char* name : {"run_and_throw", "run_and_throw_before_a_second_save"}) {
    EXPECT_TRUE(ends_in_one_error(run(name), {"the user's own error"})) << name;
    EXPECT_TRUE(is_saved()) << name;
  }
}

TEST_P(Endings, ASaveOutlivesAnExceptionThatNothingCatchesAndAnExit) {
  EXPECT_TRUE(mentions(run("throw").err, {"the user's own error"}));
  EXPECT_TRUE(is_saved());
  EXPECT_NE(run("exit").status, 0);
  EXPECT_TRUE(is_saved());
}

// With the default timeout, so a rank that waited for that would fail this test.
TEST_P(Endings, ASaveThatFailsMeanwhileIsReportedAndHoldsNoRank) {
  const Outcome outcome = run("run_and_throw_on_a_full_disk");
  EXPECT_TRUE(ends_in_one_error(outcome, {"the user's own error"}));
  EXPECT_TRUE(mentions(outcome.err, {"is lost", "File too large"}));
  EXPECT_FALSE(exists(path));
}

TEST_P(Endings, ALostSaveIsNoSuccess) {
  const Outcome outcome = run("lose_a_save");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"the asynchronous save", "File too large"}));
  EXPECT_TRUE(mentions(read_file(path.string() + ".txt"), {"bye"}));
  const Outcome exited = execute({GetParam(), "lose_a_save_and_exit", path});
  EXPECT_EQ(exited.status, 1);
  EXPECT_TRUE(mentions(exited.err, {"is lost", "File too large"}));
}

TEST_P(Endings, AnErrorOfEnqueuedWorkFailsTheProcessUnlessTheProgramReceivedIt) {
  const Outcome ignored = run("ignore_a_mismatch", 2);
  EXPECT_EQ(ignored.status, 1);
  EXPECT_TRUE(mentions(ignored.err, {"ends after an error", "disagree"}));
  EXPECT_EQ(run("catch_a_mismatch", 2).status, 0);
}

INSTANTIATE_TEST_SUITE_P(Host, Endings, testing::Values(SAVING_JOB));
#ifdef SIMULATED_SAVING_JOB
INSTANTIATE_TEST_SUITE_P(Simulated, Endings, testing::Values(SIMULATED_SAVING_JOB));
#endif

}  // namespace
}  // namespace meshard::test
