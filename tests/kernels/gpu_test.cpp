// What only the GPU's kernels do: rows, trees, lists of pieces, and grids that go round.

#include <cmath>
#include <numeric>

#include "kernels/cuda/kernels.hpp"
#include "kernels/mirror.hpp"
#include "kernels/targets.hpp"
#include "support/machine.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

namespace gpu = kernels::cuda;

class GpuKernels : public OnTarget {
 protected:
  /// A few times what one grid covers.
  static std::size_t many() { return is_simulated() ? 20'011 : (std::size_t{1} << 26) + 11; }

  /// More than one launch takes, of all lengths and with gaps between them.
  std::vector<std::pair<std::size_t, std::size_t>> random_pieces(std::size_t count) {
    std::vector<std::pair<std::size_t, std::size_t>> pieces;
    for (std::size_t begin = random() % 7; begin < count; begin += random() % 3 * (random() % 9)) {
      const std::size_t longest = random() % 30 == 0 ? 900 : 20;
      pieces.emplace_back(begin, std::min(random() % longest, count - begin));
      begin += pieces.back().second;
    }
    return pieces;
  }
};

TEST_P(GpuKernels, GridsGoRoundAtEveryPairOfAlignments) {
  std::vector<float> input(many());
  for (float& value : input) value = static_cast<float>(random() % 100'000);
  std::vector<BFloat16> expected(input.size());
  std::vector<std::uint16_t> actual(input.size());
  kernels::host::cast(input, expected);
  for (const std::size_t from : {0, 1, 2, 3}) {
    for (const std::size_t to : {0, 1, 4, 7}) {
      const std::size_t count = input.size() - 7;
      target.cast(ConstView(input).slice(from, count), {&actual[to], count, DType::bf16});
      ASSERT_EQ(std::memcmp(&actual[to], &expected[from], 2 * count), 0) << from << " " << to;
    }
  }
}

TEST_P(GpuKernels, CopiesKeepEveryByteOfEveryDType) {
  for (const DType dtype : {DType::u8, DType::bf16, DType::i32, DType::f64}) {
    for (const std::size_t length : kLengths) {
      Guarded input(length, dtype, misalignment());
      Guarded output(length, dtype, misalignment());
      auto* const bytes = static_cast<std::uint8_t*>(input.view().data());
      std::generate_n(bytes, input.view().bytes(), [&] { return random() % 256; });
      target.cast(input.view(), output.view());
      EXPECT_EQ(std::memcmp(bytes, output.view().data(), input.view().bytes()), 0);
    }
  }
}

TEST_P(GpuKernels, OneLaunchCastsRowsAndLeavesTheGaps) {
  const std::vector<double> values = random_values(random, DType::bf16, 5 * std::size_t{41});
  Guarded input(values, DType::bf16);
  std::vector<float> output(5 * std::size_t{64}, -1);
  gpu::cast(nullptr, Mirror(input.view()).view().slice(0, 37),
            Mirror(View(output)).view().slice(0, 37),
            {.count = 5, .input_pitch = 41, .output_pitch = 64});
  for (std::size_t i = 0; i < output.size(); ++i) {
    ASSERT_EQ(output[i], i % 64 < 37 ? values[(i / 64 * 41) + (i % 64)] : -1) << i;
  }
}

TEST_P(GpuKernels, TreesAddAdjacentPairsFirst) {
  constexpr std::size_t kCount = 67;
  for (const DType wide : {DType::f32, DType::f64}) {
    for (int terms = 1; terms <= 18; ++terms) {
      ReferenceReduction reference{{}, {}, wide, DType::f32, static_cast<double>(terms)};
      Guarded rows(terms * kCount, wide);
      for (int term = 0; term < terms; ++term) {
        reference.inputs.push_back(random_values(random, wide, kCount));
        reference.nodes.push_back({term});
        write(reference.inputs.back(), rows.view().slice(term * kCount, kCount));
      }
      std::vector<float> sums(kCount);
      gpu::reduce_as_tree(nullptr, {Mirror(rows.view()).view().slice(0, kCount), terms, kCount,
                                    Mirror(View(sums)).view(), reference.divisor});
      ASSERT_TRUE(holds(sums, reference.result())) << terms << " terms";
    }
  }
}

TEST_P(GpuKernels, ListsOfPiecesSpareTheGapsAndHaveStepsOfTheirOwn) {
  constexpr std::size_t kCount = 9001;
  const auto pieces = random_pieces(kCount);
  ASSERT_GT(pieces.size(), 250U);
  const auto pieces_of = [&](View all) {
    std::vector<View> views;
    views.reserve(pieces.size());
    for (const auto& [begin, count] : pieces) views.push_back(all.slice(begin, count));
    return views;
  };
  // The gaps are NaN, which would spread if they were read.
  std::vector<float> start(kCount, std::nanf(""));
  double squares = 0;
  for (const View piece : pieces_of(start)) {
    for (float& value : piece.as<float>()) {
      value = static_cast<float>(random() % 1000);
      squares += value * value;
    }
  }
  std::vector<double> workspace(kernels::kNormWorkspace);
  gpu::measure(nullptr, pieces_of(Mirror(ConstView(start)).view()), Norm::two,
               Mirror(View(workspace)).view());
  EXPECT_EQ(workspace[0], squares);

  using Plan = kernels::UpdatePlan<kernels::AdamWStep>;
  std::vector<Plan> plans;
  while (plans.size() < pieces.size()) {
    const float decay = 1 / static_cast<float>(1 + plans.size());
    plans.push_back({{0.9F, 0.1F, 0.999F, 0.001F, decay, 0.011F, 18.27F, 1e-8F}});
  }
  const auto updates_of = [&](const std::array<View, 4>& all, const void* first_plan) {
    std::vector<kernels::Update<kernels::AdamWStep>> updates;
    updates.reserve(pieces.size());
    for (const auto& [begin, count] : pieces) {
      updates.push_back({{all[0].slice(begin, count), all[1].slice(begin, count),
                          all[2].slice(begin, count), all[3].slice(begin, count)},
                         static_cast<const Plan*>(first_plan) + updates.size()});
    }
    return updates;
  };
  std::ranges::replace_if(start, [](float value) { return std::isnan(value); }, 7.0F);
  std::array<std::vector<float>, 4> actual = {start, start, start, start};
  std::array<std::vector<float>, 4> expected = actual;
  {
    const std::array on_gpu = {Mirror(View(actual[0])), Mirror(View(actual[1])),
                               Mirror(View(actual[2])), Mirror(View(actual[3]))};
    gpu::clip(nullptr, pieces_of(on_gpu[1].view()), Mirror(ConstView(&squares, 1)).view(),
              Norm::max, 3);
    gpu::update(
        nullptr,
        updates_of(
            {on_gpu[0].view(), on_gpu[1].view(), on_gpu[2].view(), on_gpu[3].view()},
            Mirror(ConstView(plans.data(), plans.size() * sizeof(Plan), DType::u8)).view().data()));
  }
  for (const auto& [tensors, plan] :
       updates_of({expected[0], expected[1], expected[2], expected[3]}, plans.data())) {
    kernels::host::scale(tensors.grad, static_cast<float>(3 / (squares + 1e-6)));
    kernels::host::adamw(tensors, plan->step);
  }
  EXPECT_EQ(actual, expected);
}

TEST_P(GpuKernels, IndicesPassThirtyTwoBits) {
  if (is_simulated()) GTEST_SKIP() << "it would take the simulator many minutes";
  constexpr std::size_t kCount = (std::size_t{1} << 32) + 35;
  void* memory = nullptr;
  if (cudaMalloc(&memory, 2 * kCount) != cudaSuccess) GTEST_SKIP() << "needs 8 GiB on the GPU";
  const View all(memory, 2 * kCount, DType::u8, Device::cuda);
  const View input = all.slice(0, kCount);
  const View output = all.slice(kCount, kCount);
  ASSERT_EQ(cudaMemsetAsync(memory, 0, all.bytes(), nullptr), cudaSuccess);
  const std::array places = {std::size_t{0}, kCount / 2, kCount - 20, kCount - 1};
  for (std::uint8_t mark = 1; const std::size_t place : places) {
    copy_and_wait(input.slice(place, 1).data(), &++mark, 1);
  }
  gpu::cast(nullptr, input, output);
  gpu::reduce(nullptr, {.first = input, .output = output, .accumulate = true});
  for (int mark = 1; const std::size_t place : places) {
    std::uint8_t sum = 0;
    copy_and_wait(&sum, output.slice(place, 1).data(), 1);
    EXPECT_EQ(sum, 2 * ++mark);
  }
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
}

RUN_ON_ALL_TARGETS(GpuKernels);

}  // namespace
}  // namespace meshard::test
