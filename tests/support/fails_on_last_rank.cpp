// Must fail: the job tests run it to show that one rank's failure is not lost.

#include <gtest/gtest.h>

#include "support/ranks.hpp"

TEST(Harness, FailsOnTheLastRankOnly) {
  EXPECT_NE(meshard::test::world_rank(), meshard::test::world_size() - 1);
}
