// Runs `meshard info` as a user does.

#include "core/settings.hpp"
#include "support/errors.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

TEST(InfoCommand, PrintsTheMachineAndEverySetting) {
  const Outcome outcome = execute({TOOL, "info"}, {"MESHARD_TIMEOUT=12.5"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"build ", "(MPI ", "SIMD target ", "GPUs ", "of RAM and swap",
                                     "12.5         from the environment"}));
  for (const detail::SettingValue& setting : detail::list_settings({})) {
    EXPECT_EQ(lines_starting(outcome.out, std::string(setting.variable) + " ").size(), 1U);
  }
}

TEST(InfoCommand, ReportsWhatIsNoSettingAndBadValues) {
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "info"}, {"MESHARD_TIMOUT=5"}),
                                {"MESHARD_TIMOUT", "did you mean MESHARD_TIMEOUT?"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "info"}, {"MESHARD_TURBO=1"}),
                                {"no settings: MESHARD_TURBO"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "info"}, {"MESHARD_CHECK=yes"}),
                                {"MESHARD_CHECK is \"yes\""}));
}

}  // namespace
}  // namespace meshard::test
