#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "core/views.hpp"
#include "kernels/combine.hpp"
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
  for_each_vector<Out>(
      hn::ScalableTag<Lane>(), reduction.output.count(), output,
      reduction.stores == Stores::streaming,
      SumFloats<In, Out, Inputs>{
          .inputs = inputs,
          .output = output,
          .operand = power_of_two ? static_cast<Lane>(reduction.factor) / divisor : divisor,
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

template <Op kOp, class T, std::size_t kCount>
HWY_INLINE void combine_tiles(std::array<T, kCount>& results, const std::array<T, kCount>& terms) {
  for (std::size_t index = 0; index < kCount; ++index)
    results[index] = combine(kOp, results[index], terms[index]);
}

#if HWY_TARGET != HWY_SCALAR
/// Values lie in the even lanes and their indices in the odd ones, which no compiler vectorises
/// well.
template <Op kOp, class T, std::size_t kCount>
  requires(kOp != detail::kMergeStatistics)
HWY_INLINE void combine_tiles(std::array<Located<T>, kCount>& results,
                              const std::array<Located<T>, kCount>& terms) {
  using Bits = decltype(Located<T>::index);
  const hn::CappedTag<Bits, 64 / sizeof(Bits)> d;
  // The larger key wins: as preference_of for a value, and the complement of an index.
  const auto keys_of = [&](auto pairs) HWY_ATTR {
    auto values = kOp == Op::min ? hn::Not(pairs) : pairs;
    if constexpr (std::is_floating_point_v<T>) {
      const auto largest = hn::Set(d, std::numeric_limits<Bits>::max());
      const auto infinity = hn::Set(d, std::bit_cast<Bits>(std::numeric_limits<T>::infinity()));
      values = hn::IfThenElse(hn::Gt(hn::And(pairs, largest), infinity), largest,
                              hn::Xor(values, hn::And(hn::BroadcastSignBit(pairs), largest)));
    }
    return hn::OddEven(hn::Not(pairs), values);
  };
  auto* const lefts = reinterpret_cast<Bits*>(results.data());
  const auto* const rights = reinterpret_cast<const Bits*>(terms.data());
  for (std::size_t lane = 0; lane < 2 * kCount; lane += hn::Lanes(d)) {
    const auto left = hn::LoadU(d, lefts + lane);
    const auto right = hn::LoadU(d, rights + lane);
    const auto first = keys_of(left);
    const auto second = keys_of(right);
    const auto takes_right = hn::Or(hn::Gt(hn::DupEven(second), hn::DupEven(first)),
                                    hn::And(hn::Eq(hn::DupEven(second), hn::DupEven(first)),
                                            hn::Gt(hn::DupOdd(second), hn::DupOdd(first))));
    hn::StoreU(hn::IfThenElse(takes_right, right, left), d, lefts + lane);
  }
}
#endif

template <Op kOp, class T, std::size_t kCount>
HWY_INLINE void finish_tile(std::array<T, kCount>& results, double divisor) {
  if constexpr (detail::is_logical(kOp)) {
    for (T& result : results) result = result != 0 ? 1 : 0;
  } else if constexpr (kOp == Op::sum) {
    using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    if (divisor != 1) {
      for (T& result : results) result = static_cast<T>(result / static_cast<Wide>(divisor));
    }
  }
}

/// Plain loops over a few cache lines at a time, which the compiler vectorises per target.
template <class T, Op kOp>
HWY_NOINLINE void reduce_elements(const Reduction& reduction) {
  constexpr std::size_t kTileBytes = 256;
  using Tile = std::array<T, kTileBytes / sizeof(T)>;
  auto* const output = static_cast<std::byte*>(reduction.output.data());
  const std::span inputs = reduction.inputs;
  const bool streams = reduction.stores == Stores::streaming;
  const double divisor = reduction.divisor;
  const bool accumulates = reduction.accumulate;
  const auto reduce_tile = [&](std::size_t first, auto bytes) HWY_ATTR {
    const auto load = [&](const void* buffer) HWY_ATTR {
      const std::byte* const from = static_cast<const std::byte*>(buffer) + first;
      for (std::size_t line = 0; line < bytes; line += 64) fetch_ahead(from + line);
      Tile tile{};
      std::memcpy(tile.data(), from, bytes);
      return tile;
    };
    alignas(64) Tile results = load(inputs[0]);
    const auto take = [&](const void* buffer)
                          HWY_ATTR { combine_tiles<kOp>(results, load(buffer)); };
    for (const void* input : inputs.subspan(1)) take(input);
    finish_tile<kOp>(results, divisor);
    if (accumulates) take(output);
    if (streams && bytes == kTileBytes &&
        reinterpret_cast<std::uintptr_t>(output + first) % 64 == 0) {
      stream_lines(reinterpret_cast<const std::byte*>(results.data()), output + first, bytes);
    } else {
      std::memcpy(output + first, results.data(), bytes);
    }
  };
  const std::size_t all = reduction.output.bytes();
  // Only whole lines can be streamed.
  const std::size_t to_a_line = (0 - reinterpret_cast<std::uintptr_t>(output)) % 64;
  std::size_t done = streams && to_a_line % sizeof(T) == 0 ? std::min(to_a_line, all) : 0;
  if (done > 0) reduce_tile(0, done);
  for (; done + kTileBytes <= all; done += kTileBytes)
    reduce_tile(done, std::integral_constant<std::size_t, kTileBytes>());
  if (done < all) reduce_tile(done, all - done);
  if (streams) hwy::FlushStream();
}

// Ops that do not look at the sign share the code of the unsigned type.
template <class T>
void reduce_integers(const Reduction& reduction) {
  using Unsigned = std::make_unsigned_t<T>;
  switch (reduction.op) {
    case Op::prod: reduce_elements<Unsigned, Op::prod>(reduction); break;
    case Op::min: reduce_elements<T, Op::min>(reduction); break;
    case Op::max: reduce_elements<T, Op::max>(reduction); break;
    case Op::logical_and: reduce_elements<Unsigned, Op::logical_and>(reduction); break;
    case Op::logical_or: reduce_elements<Unsigned, Op::logical_or>(reduction); break;
    case Op::logical_xor: reduce_elements<Unsigned, Op::logical_xor>(reduction); break;
    default: reduce_elements<T, Op::sum>(reduction);
  }
}

void reduce_bits(const Reduction& reduction) {
  switch (reduction.op) {
    case Op::bit_and: reduce_elements<std::uint8_t, Op::bit_and>(reduction); break;
    case Op::bit_or: reduce_elements<std::uint8_t, Op::bit_or>(reduction); break;
    default: reduce_elements<std::uint8_t, Op::bit_xor>(reduction);
  }
}

template <class T>
void reduce_located(const Reduction& reduction) {
  switch (reduction.op) {
    case Op::min: reduce_elements<Located<T>, Op::min>(reduction); break;
    case Op::max: reduce_elements<Located<T>, Op::max>(reduction); break;
    default: reduce_elements<Located<std::int64_t>, detail::kMergeStatistics>(reduction);
  }
}

void reduce_reals(const Reduction& reduction) {
  if (!is_castable_float(reduction.input_dtype)) {
    if (detail::is_bitwise(reduction.op)) {
      reduce_bits(reduction);
    } else if (detail::is_located(reduction.input_dtype)) {
      with_located_type(reduction.input_dtype,
                        [&]<class T>(Located<T>) { reduce_located<T>(reduction); });
    } else {
      with_integer_type(reduction.input_dtype, [&]<class T>(T) { reduce_integers<T>(reduction); });
    }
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

void scan_rows(View all, std::size_t rows, Op op) {
  const std::size_t length = all.count() / rows;
  for (std::size_t row = detail::is_logical(op) ? 0 : 1; row < rows; ++row) {
    const View own = all.slice(row * length, length);
    const std::array<const void*, 2> terms = {all.slice((row > 0 ? row - 1 : 0) * length, 0).data(),
                                              own.data()};
    reduce({.inputs = std::span(terms).last(row > 0 ? 2 : 1),
            .input_dtype = all.dtype(),
            .output = own,
            .op = op});
  }
}

void fill(View output, const Pattern& pattern) {
  auto* const bytes = static_cast<std::byte*>(output.data());
  const std::size_t all = output.bytes();
  const std::size_t whole = detail::round_down(all, sizeof(pattern));
  const Pattern copy = pattern;  // Which the stores cannot alias, so it stays in a register.
  for (std::size_t at = 0; at < whole; at += sizeof(copy))
    std::memcpy(bytes + at, copy.data(), sizeof(copy));
  std::copy_n(copy.begin(), all - whole, bytes + whole);
}

}  // namespace meshard::kernels::host
#endif
