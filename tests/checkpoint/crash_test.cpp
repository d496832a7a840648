// Jobs that are killed at each file operation of a save.

#include <csignal>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

/// Each run reports on the one before. Returns the versions that they found.
std::string crash_everywhere(const std::string& mode, const std::string& victim) {
  const Scratch folder;
  std::string versions;
  for (int after = 0; after < 200; ++after) {
    const Outcome outcome =
        launch(2, {CRASHING_SAVE, folder.path(), mode, victim, std::to_string(after)});
    EXPECT_TRUE(mentions(outcome.out, {"entries 1\n"})) << outcome.err;
    const std::vector found = lines_starting(outcome.out, "found ");
    if (after > 0) versions += found.empty() ? "none" : found[0].substr(6);
    if (outcome.status == 0) break;
    // Open MPI adds 128 to the signal, MPICH does not, and Intel MPI gives 255.
    EXPECT_TRUE(outcome.status % 128 == SIGKILL || outcome.status == 255) << outcome.err;
  }
  return versions;
}

TEST(Crashes, LeaveTheOldCheckpointUntilTheNewOneIsWhole) {
  for (const std::string mode : {"now", "later"}) {
    const std::string of_first = crash_everywhere(mode, "0");
    const std::size_t old = of_first.find_first_not_of('1');
    EXPECT_GE(old, 15U) << of_first;
    ASSERT_LT(old, of_first.size());
    // In the background, the operations before the commit depend on which receipts come in time.
    EXPECT_EQ(of_first.find_first_not_of(mode == "now" ? "2" : "12", old), std::string::npos)
        << of_first;
    EXPECT_EQ(of_first.back(), '2');
    const std::string of_second = crash_everywhere(mode, "1");
    EXPECT_GE(of_second.size(), 4U);
    EXPECT_EQ(of_second, std::string(of_second.size(), '1'));
  }
}

TEST(Crashes, ASaveThatNobodyWaitedForStillFailsTheJob) {
  const Scratch folder;
  EXPECT_TRUE(ends_in_one_error(launch(2, {CRASHING_SAVE, folder.path(), "unawaited", "1", "1"}),
                                {"asynchronous save", "No space left"}));
}

}  // namespace
}  // namespace meshard::test
