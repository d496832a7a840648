#include "comm/transports/shm/protocol_tuner.hpp"

#include <gtest/gtest.h>

namespace meshard::test {
namespace {

using PerProtocol = std::array<int, 3>;

/// How many of 30 calls are staged, streamed and zero-copy, if each way takes so many seconds.
PerProtocol protocols_taken(detail::ProtocolTuner& tuner, std::size_t bytes, PerProtocol seconds,
                            bool may_zero_copy = true) {
  PerProtocol taken{};
  for (int call = 0; call < 30; ++call) {
    const detail::ProtocolTuner::Sample sample = tuner.start(bytes, may_zero_copy);
    const auto protocol = static_cast<std::size_t>(sample.protocol());
    ++taken[protocol];
    sample.finish(detail::Seconds(seconds[protocol]));
  }
  return taken;
}

TEST(ProtocolTuner, KeepsTheFastestWayForEachSize) {
  detail::ProtocolTuner tuner;
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {1, 2, 3}), (PerProtocol{26, 2, 2}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 23, {3, 1, 2}), (PerProtocol{2, 26, 2}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 26, {3, 2, 1}), (PerProtocol{2, 2, 26}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 26, {3, 2, 1}, /*may_zero_copy=*/false),
            (PerProtocol{0, 30, 0}));
}

TEST(ProtocolTuner, LeavesAWayThatHasBecomeSlow) {
  detail::ProtocolTuner tuner;
  protocols_taken(tuner, 1 << 20, {1, 2, 3});
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {4, 2, 3}), (PerProtocol{3, 27, 0}));
}

TEST(ProtocolTuner, ReturnsToAWayThatHasBecomeFast) {
  detail::ProtocolTuner tuner;
  protocols_taken(tuner, 1 << 20, {4, 2, 3});
  for (int later = 0; later < 3; ++later) protocols_taken(tuner, 1 << 20, {1, 2, 3});
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {1, 2, 3}), (PerProtocol{29, 1, 0}));
}

}  // namespace
}  // namespace meshard::test
