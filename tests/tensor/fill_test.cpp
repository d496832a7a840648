#include <complex>
#include <set>

#include "support/array.hpp"
#include "tensor/helpers.hpp"

namespace meshard::test {
namespace {

using Fills = Tensors;

TEST_F(Fills, AFunctionGetsEachIndexOfTheWholeTensor) {
  const Shape shape = {3, 700, 5};
  for (const Layout& layout : {Layout({Shard(0)}), Layout({Shard(1)}), Layout({Shard(2)}),
                               Layout({Partial()}), Layout({Partial(Op::min)})}) {
    const DistTensor tensor(line, shape, DType::f32, layout);
    tensor.fill([](Index /*at*/) { return 0.5; });
    tensor.fill([](Index at) { return (((at[0] * 700) + at[1]) * 5) + at[2]; });
    EXPECT_EQ(whole_of(tensor), count_up(element_count(shape))) << to_string(layout);
  }
}

TEST_F(Fills, AFunctionsValueIsConvertedToTheDType) {
  const auto filled = [&]<class T>(T kind, auto value) {
    const DistTensor tensor(line, {}, kDTypeOf<T>);
    tensor.fill([&](Index /*at*/) { return value; });
    cast(tensor.local(), {&kind, 1});
    return kind;
  };
  using Complex = std::complex<float>;
  EXPECT_EQ(filled(BFloat16(), 1 + 0x1p-8 + 0x1p-40).bits, 0x3F81);
  EXPECT_EQ(filled(0.0, UINT64_MAX), 0x1p64);
  EXPECT_EQ(filled(std::int16_t(), -3), -3);
  EXPECT_EQ(filled(std::uint64_t(), UINT64_MAX), UINT64_MAX);
  EXPECT_EQ(filled(false, 256), true);
  EXPECT_EQ(filled(Complex(), std::complex(1.5, -2.0)), Complex(1.5F, -2));
  EXPECT_EQ(filled(Complex(7, 7), 2.5F), Complex(2.5F, 0));
  EXPECT_EQ(filled(Float8E4M3(), Float8E4M3{9}).bits, 9);
  EXPECT_TRUE(refused({"gives f64, which cannot fill a tensor of i32"}, [&] { filled(0, 0.5); }));
  EXPECT_TRUE(refused({"gives c64", "of f32"}, [&] { filled(0.0F, Complex()); }));
}

TEST_F(Fills, RandomBitsDoNotDependOnTheMeshLayoutOrDevice) {
  const Mesh alone(context, {{"x", 1}}, {.ranks = {0}});
  const Mesh grid(context, {{"a", size % 2 == 0 ? 2 : 1}, {"b", kRest}});
  const Array<float> transposed(context, 40);
  for (const bool normal : {false, true}) {
    const auto drawn = [&](const DistTensor& tensor, std::uint64_t seed = 42) {
      normal ? tensor.fill_normal(seed, 1, 3) : tensor.fill_uniform(seed, -1, 3);
      return whole_of(tensor);
    };
    Values expected = drawn(DistTensor(alone, {6, 6}, DType::f32, {}, {Device::host}));
    world.broadcast(expected, expected, 0);
    EXPECT_EQ(std::set(expected.begin(), expected.end()).size(), 36U);
    for (const Layout& layout : {Layout(), Layout({{"a"}, {"b"}}), Layout({{}, {"b", "a"}}),
                                 Layout({{"a"}, {}}).with_partial("b")}) {
      EXPECT_EQ(drawn(DistTensor(grid, {6, 6}, DType::f32, layout)), expected) << to_string(layout);
    }
    EXPECT_EQ(drawn(DistTensor::wrap(line, {6, 6}, {}, {transposed, {6, 6}, {1, 6}, 2})), expected);
    EXPECT_NE(drawn(DistTensor(line, {6, 6}, DType::f32), 43), expected);

    const DistTensor pairs(line, {6, 3}, DType::c64, {{}, {"x"}});
    normal ? pairs.fill_normal(42, 1, 3) : pairs.fill_uniform(42, -1, 3);
    std::vector<float> parts(36);
    pairs.all_gather({parts.data(), 18, DType::c64});
    EXPECT_TRUE(holds(parts, expected));
  }
}

TEST_F(Fills, RoundingNeverLeavesAUniformRange) {
  const auto values_in = [&](DType dtype, double low, double high) {
    const DistTensor tensor(line, {2000}, dtype, {{"x"}});
    tensor.fill_uniform(1, low, high);
    const Values whole = whole_of(tensor);
    return std::set(whole.begin(), whole.end());
  };
  EXPECT_EQ(values_in(DType::bf16, 256, 262), (std::set<double>{256, 258, 260}));
  EXPECT_EQ(values_in(DType::bf16, -262.5, -256.5), (std::set<double>{-262, -260, -258}));
  EXPECT_EQ(values_in(DType::f16, -0x2p-24, 0), (std::set{-0x2p-24, -0x1p-24}));
  EXPECT_EQ(values_in(DType::f16, 0x1p-30, 0x3p-24), (std::set{0x1p-24, 0x2p-24}));
  EXPECT_TRUE(
      refused({"passes the largest f16, which is 65504"}, [&] { values_in(DType::f16, 0, 1e6); }));
  EXPECT_TRUE(refused({"bf16 has no value from 256.5 up to 258"},
                      [&] { values_in(DType::bf16, 256.5, 258); }));
  EXPECT_TRUE(refused({"low < high, not 1 to 1"}, [&] { values_in(DType::f32, 1, 1); }));
  EXPECT_TRUE(refused({"finite", "0 to inf"}, [&] { values_in(DType::f32, 0, kInfinity); }));
  EXPECT_TRUE(refused({"the tensor is i32"}, [&] { values_in(DType::i32, 0, 1); }));
  EXPECT_TRUE(
      refused({"not 0 and -1"}, [&] { DistTensor(line, {}, DType::f32).fill_normal(1, 0, -1); }));
}

}  // namespace
}  // namespace meshard::test
