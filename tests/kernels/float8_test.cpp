#include <cmath>
#include <numeric>

#include "kernels/targets.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

constexpr std::array kFloat8DTypes = {DType::f8_e4m3, DType::f8_e5m2};

class Float8Kernels : public OnTarget {
 protected:
  static std::vector<std::uint8_t> all_codes() {
    std::vector<std::uint8_t> codes(256);
    std::iota(codes.begin(), codes.end(), 0);
    return codes;
  }

  template <class T>
  std::vector<std::uint8_t> codes_of(const std::vector<T>& values, DType dtype) {
    std::vector<std::uint8_t> codes(values.size());
    target.cast(values, {codes.data(), codes.size(), dtype});
    return codes;
  }

  void check_round_trip(const std::vector<double>& values, DType from, DType to, std::size_t block,
                        bool is_streaming) {
    const auto stores = static_cast<kernels::host::Stores>(is_streaming);
    Guarded input(values, from, misalignment());
    Guarded room(values.size() + 64, DType::f8_e4m3);
    const std::size_t to_line = 64 - (reinterpret_cast<std::uintptr_t>(room.view().data()) % 64);
    const View codes = room.view().slice(is_streaming ? to_line : misalignment(), values.size());
    Guarded scales(values.size() / block, DType::bf16, misalignment());
    Guarded output(values.size(), to, misalignment());
    target.quantize(input.view(), {codes, scales.view(), block}, stores);
    target.dequantize({codes, scales.view(), block}, output.view());
    std::vector<double> expected = quantized(read(input.view()), block);
    const std::vector<double> coded = dequantized(codes, scales.view(), block);
    EXPECT_TRUE(holds(coded, expected));
    for (double& value : expected) value = round_to(to, round_to(DType::f32, value));
    EXPECT_TRUE(holds(output.view(), expected));
    for (const Guarded* each : {&room, &scales, &output}) EXPECT_TRUE(each->guards_intact());
  }
};

TEST_P(Float8Kernels, EveryCodeIsCastToEveryFloat) {
  const std::vector<std::uint8_t> codes = all_codes();
  for (const DType from : kFloat8DTypes) {
    const ConstView input(codes.data(), codes.size(), from);
    for (const DType to :
         {DType::f64, DType::f32, DType::f16, DType::bf16, DType::f8_e4m3, DType::f8_e5m2}) {
      Guarded output(codes.size(), to, misalignment());
      target.cast(input, output.view());
      std::vector<double> expected = read(input);
      for (double& value : expected) value = round_to(to, value);
      EXPECT_TRUE(holds(output.view(), expected)) << name_of(from) << " to " << name_of(to);
    }
  }
}

TEST_P(Float8Kernels, TiesAndTheirNeighboursRoundToNearestEven) {
  const std::vector<std::uint8_t> codes = all_codes();
  for (const DType to : kFloat8DTypes) {
    const std::vector<double> exact = read({codes.data(), 128, to});
    std::vector<double> values;
    for (std::size_t code = 0; std::isfinite(exact[code + 1]); ++code) {
      const auto tie = static_cast<float>((exact[code] + exact[code + 1]) / 2);
      for (const float value : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 1e9F)})
        values.insert(values.end(), {value, -value, exact[code]});
    }
    for (const DType from : kFloatDTypes) {
      Guarded input(values, from, misalignment());
      Guarded output(values.size(), to, misalignment());
      target.cast(input.view(), output.view());
      std::vector<double> expected = read(input.view());
      for (double& value : expected) value = round_to(to, value);
      EXPECT_TRUE(holds(output.view(), expected)) << name_of(from) << " to " << name_of(to);
      EXPECT_TRUE(output.guards_intact());
    }
  }
}

// The codes are those of PyTorch 2.16.
TEST_P(Float8Kernels, TheEdgesHavePyTorchsBits) {
  using Codes = std::vector<std::uint8_t>;
  const std::vector<float> edges = {HUGE_VALF, -HUGE_VALF, NAN,   -NAN,  464,
                                    465,       1e9,        61439, 61440, -1e-30F};
  EXPECT_EQ(codes_of(edges, DType::f8_e4m3),
            (Codes{0x7E, 0xFE, 0x7F, 0xFF, 0x7E, 0x7E, 0x7E, 0x7E, 0x7E, 0x80}));
  EXPECT_EQ(codes_of(edges, DType::f8_e5m2),
            (Codes{0x7C, 0xFC, 0x7F, 0xFF, 0x5F, 0x5F, 0x7C, 0x7B, 0x7C, 0x80}));
  // Rounding these to f32 first would make ties of them, which round down.
  const std::vector<double> above_ties = {1.0625 + 0x1p-40, 1.125 + 0x1p-40};
  EXPECT_EQ(codes_of(above_ties, DType::f8_e4m3), (Codes{0x39, 0x39}));
  EXPECT_EQ(codes_of(above_ties, DType::f8_e5m2), (Codes{0x3C, 0x3D}));
}

TEST_P(Float8Kernels, BlocksOfEverySizeComeBackRounded) {
  constexpr std::array kDTypes = {DType::f32, DType::bf16, DType::f16};
  std::size_t turn = 0;
  for (std::size_t block = kernels::kLeastBlock; block <= kernels::kMostBlock; block *= 2, ++turn) {
    const DType from = kDTypes[turn % 3];
    for (const bool is_streaming : {false, true}) {
      check_round_trip(random_values(random, from, 1024 + (3 * block)), from, kDTypes[turn / 2],
                       block, is_streaming);
    }
  }
}

TEST_P(Float8Kernels, AScaleFitsAnyMagnitudeAndNeverHidesAnOverflow) {
  std::vector<double> values;
  for (const double largest :
       {0.0, 448.0, 448.001, 0x1p-149, 0x1p-120, 3e38, kInfinity, std::nan("")}) {
    for (int index = 0; index < 32; ++index)
      values.push_back(index == 21 ? -largest : std::fmin(largest, 1e30) / (index + 2));
  }
  check_round_trip(values, DType::f32, DType::f32, 32, /*is_streaming=*/false);
}

RUN_ON_ALL_TARGETS(Float8Kernels);

}  // namespace
}  // namespace meshard::test
