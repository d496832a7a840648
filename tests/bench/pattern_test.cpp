#include "bench/collectives/pattern.hpp"

#include <gtest/gtest.h>

namespace meshard::bench {
namespace {

TEST(BenchPattern, CountsWrongStaleAndMisplacedElements) {
  Options options;
  options.collective = Collective::all_gather;
  const Job job(options, 40'000, 0, 2);
  std::vector<float> output(job.output_count);
  for (const int rank : {0, 1}) {
    Pattern(options, rank, 2).fill(View(output).slice(rank * job.slice, job.slice), 7);
  }
  Pattern pattern(options, 0, 2);
  EXPECT_EQ(pattern.check(job, output, 7), 0U);
  EXPECT_GT(pattern.check(job, output, 8), 9000U);
  output[5] = output[9999] = 0;
  EXPECT_EQ(pattern.check(job, output, 7), 2U);
  std::rotate(output.begin(), output.begin() + 5000, output.end());
  EXPECT_GT(pattern.check(job, output, 7), 9000U);
}

}  // namespace
}  // namespace meshard::bench
