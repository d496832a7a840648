#include <csignal>

#include "support/ranks.hpp"

namespace meshard::test {
namespace {

volatile std::sig_atomic_t signals_passed_on = 0;

using Preemptions = WithContext;

TEST_F(Preemptions, ASignalOnOneRankStopsAllInTheSameStep) {
  for (const int number : {SIGTERM, SIGUSR1, 0}) {
    Preemption preemption(world);
    int step = 0;
    while (step < 9 && !preemption.should_stop()) {
      if (++step != 3 || rank != size - 1) continue;
      number != 0 ? static_cast<void>(std::raise(number)) : preemption.request_stop();
    }
    EXPECT_EQ(step, 3);
    EXPECT_EQ(preemption.signal(), number);
    EXPECT_TRUE(preemption.should_stop());
  }
}

TEST_F(Preemptions, AnEarlierHandlerIsSuspendedAndComesBack) {
  const auto own = +[](int /*number*/) { signals_passed_on = signals_passed_on + 1; };
  const auto before = std::signal(SIGUSR1, own);
  signals_passed_on = 0;
  {
    Preemption outer(world);
    std::ignore = Preemption(world);
    std::raise(SIGUSR1);
    EXPECT_TRUE(outer.should_stop());
    EXPECT_EQ(signals_passed_on, 0);
  }
  EXPECT_EQ(std::signal(SIGUSR1, before), own);
}

}  // namespace
}  // namespace meshard::test
