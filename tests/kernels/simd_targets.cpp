#include <hwy/targets.h>

#include "kernels/targets.hpp"

namespace meshard::test {

std::vector<Target> targets() {
  namespace host = kernels::host;
  const auto select = [](const Target& target) {
    hwy::SetSupportedTargetsForTest(target.simd);
    ASSERT_EQ(host::simd_target(), target.name);
  };
  std::vector<Target> all;
  for (const std::int64_t simd : hwy::SupportedAndGeneratedTargets()) {
    all.push_back({hwy::TargetName(simd), simd, select, host::cast, host::reduce,
                   host::sum_of_squares, host::largest_magnitude, host::scale, host::adamw,
                   host::sgd, host::copy_box, host::fill_random, host::quantize, host::dequantize});
  }
  return all;
}

}  // namespace meshard::test
