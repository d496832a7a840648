#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/views.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/integers.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/reduce.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

template <class Inputs>
constexpr bool kIsList = std::is_same_v<Inputs, std::span<const void* const>>;

template <class In, class Out, class Inputs>
struct SumFloats {
  using Lane = LaneFor<In, Out>;

  Inputs inputs;
  void* output;
  Lane operand;  // The divisor, or its reciprocal where multiplying gives the same bits.
  bool divide;
  bool accumulate;
  const void* carried;  // The sum of earlier inputs, in lanes, or null.

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    auto sum = part.template load<In>(d, inputs[0]);
    if constexpr (kIsList<Inputs>) {
      if (carried != nullptr) sum = hn::Add(part.template load<Lane>(d, carried), sum);
    }
    for (std::size_t index = 1; index < inputs.size(); ++index) {
      sum = hn::Add(sum, part.template load<In>(d, inputs[index]));
    }
    sum = divide ? hn::Div(sum, hn::Set(d, operand)) : hn::Mul(sum, hn::Set(d, operand));
    if (accumulate) sum = hn::Add(sum, part.template load<Out>(d, output));
    part.template store<Out>(d, sum, output);
  }
};

template <class In, class Out, class Inputs>
HWY_NOINLINE void sum_floats(Inputs inputs, const Reduction& reduction,
                             const void* carried = nullptr) {
  using Lane = LaneFor<In, Out>;
  const auto divisor = static_cast<Lane>(reduction.divisor);
  const auto whole = static_cast<std::uint64_t>(reduction.divisor);
  const bool power_of_two =
      static_cast<double>(whole) == reduction.divisor && std::has_single_bit(whole);
  void* const output = reduction.output.data();
  for_each_vector<Out>(hn::ScalableTag<Lane>(), reduction.output.count(), output,
                       reduction.stores == Stores::streaming,
                       SumFloats<In, Out, Inputs>{.inputs = inputs,
                                                  .output = output,
                                                  .operand = power_of_two ? 1 / divisor : divisor,
                                                  .divide = !power_of_two,
                                                  .accumulate = reduction.accumulate,
                                                  .carried = carried});
}

// More streams than this overwhelm the prefetchers, and evict each other from the first-level cache
// if they lie whole pages apart.
constexpr std::size_t kInputsAtOnce = 8;

/// Adds a few inputs at a time to a tile of partial sums, in the same order as one pass would.
template <class In, class Out>
HWY_NOINLINE void sum_many_floats(const Reduction& reduction) {
  using Lane = LaneFor<In, Out>;
  constexpr std::size_t kTile = 16384 / sizeof(Lane);
  alignas(64) std::array<Lane, kTile> partial;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::array<const void*, kInputsAtOnce> some{};

  for (std::size_t first = 0; first < reduction.output.count(); first += kTile) {
    Reduction last = reduction;
    last.output = detail::clamp(reduction.output, first, kTile);
    const Reduction earlier{.inputs = {}, .output = {partial.data(), last.output.count()}};
    for (std::size_t added = 0; added < reduction.inputs.size(); added += kInputsAtOnce) {
      const std::size_t count = std::min(kInputsAtOnce, reduction.inputs.size() - added);
      for (std::size_t index = 0; index < count; ++index) {
        some[index] =
            static_cast<const std::byte*>(reduction.inputs[added + index]) + (first * sizeof(In));
      }
      const std::span<const void* const> inputs(some.data(), count);
      const void* const carried = added > 0 ? partial.data() : nullptr;
      if (added + count < reduction.inputs.size()) {
        sum_floats<In, Lane>(inputs, earlier, carried);
      } else {
        sum_floats<In, Out>(inputs, last, carried);
      }
    }
  }
}

/// Products, minima and maxima.
template <class In, class Out>
struct CombineFloats {
  std::span<const void* const> inputs;
  void* output;
  Op op;
  bool accumulate;

  // The CPU's own minimum and maximum drop NaN, and take the two zeros for equal.
  template <class Vector>
  [[nodiscard]] HWY_INLINE Vector combine(Vector left, Vector right) const {
    if (op == Op::prod) return hn::Mul(left, right);
    const auto left_wins = op == Op::min ? hn::Lt(left, right) : hn::Gt(left, right);
    const auto of_equals = op == Op::min ? hn::Or(left, right) : hn::And(left, right);
    const auto chosen =
        hn::IfThenElse(left_wins, left, hn::IfThenElse(hn::Eq(left, right), of_equals, right));
    return hn::IfThenElse(hn::Eq(left, left), chosen, left);
  }

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    auto result = part.template load<In>(d, inputs[0]);
    for (const void* input : inputs.subspan(1)) {
      result = combine(result, part.template load<In>(d, input));
    }
    if (accumulate) result = combine(part.template load<Out>(d, output), result);
    part.template store<Out>(d, result, output);
  }
};

template <class In, class Out>
HWY_NOINLINE void combine_floats(const Reduction& reduction) {
  for_each_vector(hn::ScalableTag<LaneFor<In, Out>>(), reduction.output.count(),
                  CombineFloats<In, Out>{reduction.inputs, reduction.output.data(), reduction.op,
                                         reduction.accumulate});
}

// Plain loops over a tile in the first-level cache, which the compiler vectorises per target.
template <class T, Op kOp>
HWY_INLINE void combine_tile(T* results, const void* buffer, std::size_t first, std::size_t count) {
  const std::byte* from = static_cast<const std::byte*>(buffer) + (first * sizeof(T));
  for (std::size_t index = 0; index < count; ++index) {
    T term = 0;
    std::memcpy(&term, from + (index * sizeof(T)), sizeof(T));
    results[index] = combine_integers(kOp, results[index], term);
  }
}

template <class T, Op kOp>
HWY_NOINLINE void reduce_integers(const Reduction& reduction) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  constexpr std::size_t kTile = 2048 / sizeof(T);
  const auto divisor = static_cast<Wide>(reduction.divisor);
  std::array<T, kTile> results;  // NOLINT(cppcoreguidelines-pro-type-member-init)

  for (std::size_t first = 0; first < reduction.output.count(); first += kTile) {
    const View output = detail::clamp(reduction.output, first, kTile);
    const std::size_t count = output.count();
    std::memcpy(results.data(),
                static_cast<const std::byte*>(reduction.inputs[0]) + (first * sizeof(T)),
                output.bytes());
    for (const void* input : reduction.inputs.subspan(1)) {
      combine_tile<T, kOp>(results.data(), input, first, count);
    }
    for (std::size_t index = 0; divisor != 1 && index < count; ++index) {
      results[index] = static_cast<T>(results[index] / divisor);
    }
    if (reduction.accumulate) combine_tile<T, kOp>(results.data(), output.data(), 0, count);
    std::memcpy(output.data(), results.data(), output.bytes());
  }
}

template <class T>
void reduce_integers(const Reduction& reduction) {
  switch (reduction.op) {
    case Op::prod: reduce_integers<T, Op::prod>(reduction); break;
    case Op::min: reduce_integers<T, Op::min>(reduction); break;
    case Op::max: reduce_integers<T, Op::max>(reduction); break;
    default: reduce_integers<T, Op::sum>(reduction);
  }
}

void reduce_reals(const Reduction& reduction) {
  if (!is_castable_float(reduction.input_dtype)) {
    with_integer_type(reduction.input_dtype, [&]<class T>(T) { reduce_integers<T>(reduction); });
    return;
  }
  with_float_type(reduction.input_dtype, [&]<class In>(In) {
    with_float_type(reduction.output.dtype(), [&]<class Out>(Out) {
      if (!detail::adds(reduction.op)) {
        combine_floats<In, Out>(reduction);
      } else if (reduction.inputs.size() == 2) {
        // With few inputs, a loop over them would cost as much as the additions.
        sum_floats<In, Out>(std::array{reduction.inputs[0], reduction.inputs[1]}, reduction);
      } else if (reduction.inputs.size() > kInputsAtOnce) {
        sum_many_floats<In, Out>(reduction);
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

HWY_EXPORT(reduce_reals);

void reduce(const Reduction& reduction) {
  const StandardFloatMode mode;
  Reduction real = reduction;
  real.input_dtype = detail::as_real(ConstView(nullptr, 0, real.input_dtype)).dtype();
  real.output = detail::as_real(real.output);
  HWY_DYNAMIC_DISPATCH(reduce_reals)(real);
}

}  // namespace meshard::kernels::host
#endif
