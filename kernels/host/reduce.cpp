#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/reduce.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

template <class In, class Out, class Inputs>
struct SumFloats {
  using Lane = LaneFor<In, Out>;

  Inputs inputs;
  void* output;
  Lane operand;  // The divisor, or its reciprocal where multiplying gives the same bits.
  bool divide;
  bool accumulate;

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    auto sum = part.template load<In>(d, inputs[0]);
    for (std::size_t index = 1; index < inputs.size(); ++index) {
      sum = hn::Add(sum, part.template load<In>(d, inputs[index]));
    }
    sum = divide ? hn::Div(sum, hn::Set(d, operand)) : hn::Mul(sum, hn::Set(d, operand));
    if (accumulate) sum = hn::Add(sum, part.template load<Out>(d, output));
    part.template store<Out>(d, sum, output);
  }
};

template <class In, class Out, class Inputs>
HWY_NOINLINE void sum_floats(Inputs inputs, const Reduction& reduction) {
  using Lane = LaneFor<In, Out>;
  const auto divisor = static_cast<Lane>(reduction.divisor);
  int exponent = 0;
  const bool power_of_two = std::frexp(divisor, &exponent) == Lane{0.5};
  for_each_vector(hn::ScalableTag<Lane>(), reduction.output.count(),
                  SumFloats<In, Out, Inputs>{.inputs = inputs,
                                             .output = reduction.output.data(),
                                             .operand = power_of_two ? 1 / divisor : divisor,
                                             .divide = !power_of_two,
                                             .accumulate = reduction.accumulate});
}

// Plain loops over a tile in the first-level cache, which the compiler vectorises per target.
template <class T>
HWY_NOINLINE void sum_integers(const Reduction& reduction) {
  using Wrapping = std::make_unsigned_t<T>;
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  constexpr std::size_t kTile = 2048 / sizeof(T);
  const auto divisor = static_cast<Wide>(reduction.divisor);
  std::array<Wrapping, kTile> sums;  // NOLINT(cppcoreguidelines-pro-type-member-init)

  for (std::size_t first = 0; first < reduction.output.count(); first += kTile) {
    const std::size_t count = std::min(kTile, reduction.output.count() - first);
    const auto add = [&](const void* buffer) {
      const std::byte* from = static_cast<const std::byte*>(buffer) + (first * sizeof(T));
      for (std::size_t index = 0; index < count; ++index) {
        Wrapping term = 0;
        std::memcpy(&term, from + (index * sizeof(T)), sizeof(T));
        sums[index] = static_cast<Wrapping>(sums[index] + term);
      }
    };
    std::fill_n(sums.begin(), count, 0);
    for (const void* input : reduction.inputs) add(input);
    for (std::size_t index = 0; divisor != 1 && index < count; ++index) {
      sums[index] = static_cast<Wrapping>(static_cast<T>(sums[index]) / divisor);
    }
    if (reduction.accumulate) add(reduction.output.data());
    std::memcpy(reduction.output.slice(first, count).data(), sums.data(), count * sizeof(T));
  }
}

void sum(const Reduction& reduction) {
  if (!is_float(reduction.input_dtype)) {
    with_integer_type(reduction.input_dtype, [&]<class T>(T) { sum_integers<T>(reduction); });
    return;
  }
  with_float_type(reduction.input_dtype, [&]<class In>(In) {
    with_float_type(reduction.output.dtype(), [&]<class Out>(Out) {
      // With few inputs, a loop over them would cost as much as the additions.
      if (reduction.inputs.size() == 2) {
        sum_floats<In, Out>(std::array{reduction.inputs[0], reduction.inputs[1]}, reduction);
      } else {
        sum_floats<In, Out>(reduction.inputs, reduction);
      }
    });
  });
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(sum);

void reduce(const Reduction& reduction) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(sum)(reduction);
}

}  // namespace meshard::kernels::host
#endif
