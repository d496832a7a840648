// Scans, the further ops, factors, displacements, structs and counts that a call finds out, against
// a reference on one process. All ranks draw every rank's input from one seed.

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

using Sizes = std::vector<std::size_t>;

template <class T>
Located<T> combined(Op op, Located<T> left, Located<T> right) {
  const bool left_is_nan = std::isnan(static_cast<double>(left.value));
  const bool right_is_nan = std::isnan(static_cast<double>(right.value));
  if (left_is_nan != right_is_nan) return left_is_nan ? left : right;
  if (left_is_nan || left.value == right.value) return left.index <= right.index ? left : right;
  return (left.value < right.value) == (op == Op::min) ? left : right;
}

double combined(Op op, double left, double right) {
  if (op == Op::min) return std::min(left, right);
  if (op == Op::max) return std::max(left, right);
  return op == Op::sum ? left + right : left * right;
}

template <std::integral T>
T combined(Op op, T left, T right) {
  const auto one = static_cast<std::uint64_t>(+left);
  const auto other = static_cast<std::uint64_t>(+right);
  switch (op) {
    case Op::min: return std::min(left, right);
    case Op::max: return std::max(left, right);
    case Op::logical_and: return static_cast<T>(one != 0 && other != 0);
    case Op::logical_or: return static_cast<T>(one != 0 || other != 0);
    case Op::logical_xor: return static_cast<T>((one != 0) != (other != 0));
    case Op::bit_and: return static_cast<T>(one & other);
    case Op::bit_or: return static_cast<T>(one | other);
    case Op::bit_xor: return static_cast<T>(one ^ other);
    default: return static_cast<T>(op == Op::sum ? one + other : one * other);
  }
}

template <class T>
testing::AssertionResult same_bits(const std::vector<T>& actual, const std::vector<T>& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the lengths differ";
  for (std::size_t index = 0; index < actual.size(); ++index) {
    using Bytes = std::array<std::uint8_t, sizeof(T)>;
    if (std::bit_cast<Bytes>(actual[index]) != std::bit_cast<Bytes>(expected[index]))
      return testing::AssertionFailure() << "element " << index << " of " << actual.size();
  }
  return testing::AssertionSuccess();
}

/// Slices in a random order, with gaps between them.
struct Displaced {
  Displaced(Sizes of_slices, std::mt19937_64& random) : counts(std::move(of_slices)) {
    Sizes order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    starts.resize(counts.size());
    for (const std::size_t slice : order) {
      starts[slice] = length + (random() % 3);
      length = starts[slice] + counts[slice];
    }
  }

  /// `value_of(slice, index)` in each slice, and -1 in the gaps. A record has `width` elements.
  template <class ValueOf>
  [[nodiscard]] std::vector<int> filled(std::size_t width, ValueOf value_of) const {
    std::vector<int> values(length * width, -1);
    for (std::size_t slice = 0; slice < counts.size(); ++slice) {
      for (std::size_t index = 0; index < counts[slice] * width; ++index)
        values[(starts[slice] * width) + index] = value_of(static_cast<int>(slice), index);
    }
    return values;
  }

  Sizes counts;
  Sizes starts;
  std::size_t length = 0;
};

int marked(int from, int to, std::size_t index) {
  return static_cast<int>((index * 256) + (from * 16UL) + to);
}

class Variants : public Placed {
 protected:
  std::size_t draw_count() {
    const std::uint64_t kind = random() % 6;
    if (kind == 0) return 0;
    return 1 + (random() % (kind < 3 ? 20 : 2500));
  }

  Sizes draw_counts() {
    Sizes counts(size);
    for (std::size_t& count : counts) count = draw_count();
    return counts;
  }

  /// By sender, then by receiver.
  std::vector<Sizes> draw_pairs() {
    std::vector<Sizes> counts(size);
    for (Sizes& row : counts) row = draw_counts();
    return counts;
  }

  [[nodiscard]] Sizes own_column(const std::vector<Sizes>& counts) const {
    Sizes column;
    for (const Sizes& row : counts) column.push_back(row[rank]);
    return column;
  }

  /// Floats are small whole numbers, so that any order gives one result. Many values are equal.
  template <class T>
  T draw() {
    const auto small = static_cast<int>(random() % 5) - 2;
    if constexpr (std::is_class_v<T>) {
      T located{static_cast<decltype(T::value)>(small), static_cast<int>(random() % 100) - 50};
      if constexpr (std::is_floating_point_v<decltype(T::value)>) {
        if (random() % 16 == 0)
          located.value = std::numeric_limits<decltype(T::value)>::quiet_NaN();
      }
      return located;
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(small == 0 ? 3 : small);
    } else {
      return random() % 3 == 0 ? T{} : static_cast<T>(random());
    }
  }

  template <class T>
  std::vector<T> draw_values(std::size_t count, bool as_bool) {
    std::vector<T> values(count);
    for (T& value : values) value = draw<T>();
    if constexpr (std::is_integral_v<T>) {
      for (T& value : values) value = as_bool ? static_cast<T>(value & 1) : value;
    }
    return values;
  }

  /// Each rank chooses a blocking, enqueued or non-blocking call.
  template <class Blocking, class Starting>
  void in_any_form(const Blocking& call, const Starting& start) {
    const std::uint64_t form = own_random() % 3;
    if (form == 2) {
      start().wait();
      return;
    }
    call(form == 0 ? Stream() : side);
    side.synchronize();
  }

  /// With `as_bool`, T is a byte that holds 0 or 1.
  template <class T>
  void check_reductions(const std::vector<Op>& ops, bool as_bool = false) {
    const Op op = ops[random() % ops.size()];
    const std::size_t count = draw_count();
    const int root = static_cast<int>(random() % size);
    const bool in_place = random() % 2 == 0;
    SCOPED_TRACE(std::string(name_of(op)) + " of " + std::string(name_of(kDTypeOf<T>)));
    std::vector<T> own;
    std::vector<std::vector<T>> prefixes;
    for (int each = 0; each < size; ++each) {
      std::vector values = draw_values<T>(count, as_bool);
      if (each == rank) own = values;
      for (std::size_t index = 0; index < count; ++index) {
        if (each > 0) {
          values[index] = combined(op, prefixes.back()[index], values[index]);
        } else if (op >= Op::logical_and && op <= Op::logical_xor) {
          values[index] = combined(Op::logical_or, values[index], values[index]);
        }
      }
      prefixes.push_back(values);
    }
    const auto result_of = [&](const auto& call) {
      const Array<T> input(context, own);
      const Array<T> output(context, own);
      const auto typed = [&](View view) {
        return as_bool ? View(view.data(), count, DType::boolean, view.device()) : view;
      };
      call(typed(in_place ? output : input), typed(output));
      EXPECT_TRUE(same_bits(input.get(), own));
      return output.get();
    };
    const ReduceOptions options{.op = op};
    EXPECT_TRUE(same_bits(result_of([&](View in, View out) { world.all_reduce(in, out, options); }),
                          prefixes.back()));
    EXPECT_TRUE(
        same_bits(result_of([&](View in, View out) { world.reduce(in, out, root, options); }),
                  rank == root ? prefixes.back() : own));
    const auto scan = [&](View in, View out) {
      in_any_form([&](const Stream& stream) { world.scan(in, out, {op, stream}); },
                  [&] { return world.iscan(in, out, options); });
    };
    EXPECT_TRUE(same_bits(result_of(scan), prefixes[rank]));
    std::vector<T> before = result_of([&](View in, View out) {
      in_any_form([&](const Stream& stream) { world.exclusive_scan(in, out, {op, stream}); },
                  [&] { return world.iexclusive_scan(in, out, options); });
    });
    // Rank 0 has the identity, which changes no value.
    for (std::size_t index = 0; rank == 0 && index < count; ++index)
      before[index] = combined(op, before[index], own[index]);
    EXPECT_TRUE(same_bits(before, prefixes[std::max(rank - 1, 0)]));
  }

  std::mt19937_64 random{test_seed() + std::hash<std::string>()(GetParam().name)};
  std::mt19937_64 own_random{random() + rank};
  Stream side = context.make_stream("side");
  int trials = is_simulated() || size > 4 ? 2 : 6;
};

TEST_P(Variants, ScansAndReductionsWithEachKindOfOp) {
  const std::vector of_floats = {Op::sum, Op::prod, Op::min, Op::max};
  const std::vector of_bool = {Op::logical_and, Op::logical_or, Op::logical_xor,
                               Op::bit_and,     Op::bit_or,     Op::bit_xor};
  std::vector of_integers = of_bool;
  of_integers.insert(of_integers.end(), of_floats.begin(), of_floats.end());
  for (int trial = 0; trial < trials; ++trial) {
    check_reductions<double>(of_floats);
    check_reductions<std::int16_t>(of_integers);
    check_reductions<std::uint16_t>(of_integers);
    check_reductions<std::int64_t>(of_integers);
    check_reductions<std::uint8_t>(of_bool, /*as_bool=*/true);
    check_reductions<Located<double>>({Op::min, Op::max});
    check_reductions<Located<std::int32_t>>({Op::min, Op::max});
  }
}

// These sums round, so the order shows.
TEST_P(Variants, ScansAddFromLeftToRightAndRoundOnce) {
  for (const auto& [from, to] : {std::pair{DType::f64, DType::f64},
                                 {DType::bf16, DType::bf16},
                                 {DType::f16, DType::f32},
                                 {DType::f32, DType::bf16}}) {
    const std::size_t count = draw_count();
    ReferenceReduction reference{
        .inputs = {}, .nodes = {{}}, .input_dtype = from, .output_dtype = to};
    for (int each = 0; each < size; ++each) {
      const std::vector values = random_values(random, from, count);
      if (each > rank) continue;
      reference.inputs.push_back(values);
      reference.nodes[0].push_back(each);
    }
    const Buffer input = world.allocate(count, from);
    const Buffer output = context.allocate(count, to);
    write(reference.inputs.back(), input);
    world.scan(input, output);
    EXPECT_TRUE(holds(output, reference.result())) << name_of(from) << " to " << name_of(to);
  }
}

TEST_P(Variants, AFactorWeighsEachRanksInput) {
  const std::size_t count = 1 + draw_count();
  const double factor = 0.25 * (rank + 1);
  const auto weights_up_to = [](int ranks) { return 0.25 * ranks * (ranks + 1) / 2; };
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    const Buffer input = context.allocate(count * size, dtype);
    const Buffer output = context.allocate(count * size, dtype);
    const View slice = output.view().slice(0, count);
    const auto all = [&](double value) { return std::vector(count * size, value); };
    write(all(2), input);
    world.all_reduce(input, output, {.stream = side, .factor = factor});
    side.synchronize();
    EXPECT_TRUE(holds(output, all(2 * weights_up_to(size))));
    world.reduce(input, output, size - 1, {.op = Op::avg, .factor = factor});
    if (rank == size - 1) {
      EXPECT_TRUE(holds(output, all(2 * weights_up_to(size) / size)));
    }
    world.scan(input, output, {.factor = factor});
    EXPECT_TRUE(holds(output, all(2 * weights_up_to(rank + 1))));
    world.reduce_scatter(input, slice, {.accumulate = true, .factor = factor});
    EXPECT_TRUE(
        holds(slice, std::vector(count, 2 * (weights_up_to(rank + 1) + weights_up_to(size)))));
    EXPECT_TRUE(holds(input, all(2)));
    world.all_reduce(input, input, {.factor = factor});
    EXPECT_TRUE(holds(input, all(2 * weights_up_to(size))));
  }
}

TEST_P(Variants, GathersAndScattersWithDisplacements) {
  for (int trial = 0; trial < 2 * trials; ++trial) {
    const std::size_t width = 1 + (random() % 3);
    const int root = static_cast<int>(random() % size);
    const Displaced slices(draw_counts(), own_random);
    const Counts counts(slices.counts, slices.starts);
    const Counts roots_counts = rank == root ? counts : Counts();
    const std::vector all =
        slices.filled(width, [](int from, std::size_t index) { return marked(from, 0, index); });
    const auto first = all.begin() + static_cast<std::ptrdiff_t>(slices.starts[rank] * width);
    const std::vector own(first, first + static_cast<std::ptrdiff_t>(slices.counts[rank] * width));
    const Array<int> part(context, own);
    const Records from{part, width};

    const Array<int> everywhere(context, all.size(), -1);
    world.all_gather_v(from, {everywhere, width}, counts);
    EXPECT_EQ(everywhere.get(), all);

    const Array<int> at_root(context, rank == root ? all.size() : 0, -1);
    const Records whole{at_root, width};
    in_any_form(
        [&](const Stream& stream) { world.gather_v(from, whole, roots_counts, root, {stream}); },
        [&] { return world.igather_v(from, whole, roots_counts, root); });
    EXPECT_EQ(at_root.get(), rank == root ? all : std::vector<int>());

    const Array<int> back(context, own.size(), -1);
    const Records to{back, width};
    in_any_form(
        [&](const Stream& stream) { world.scatter_v(whole, to, roots_counts, root, {stream}); },
        [&] { return world.iscatter_v(whole, to, roots_counts, root); });
    EXPECT_EQ(back.get(), own);
  }
}

TEST_P(Variants, AllToAllWithDisplacementsOrInPlace) {
  for (int trial = 0; trial < trials; ++trial) {
    const std::vector counts = draw_pairs();
    const Displaced sent(counts[rank], own_random);
    const Displaced received(own_column(counts), own_random);
    const auto outgoing = [&](int to, std::size_t index) { return marked(rank, to, index); };
    const auto incoming = [&](int from, std::size_t index) { return marked(from, rank, index); };
    const Array<int> input(context, sent.filled(1, outgoing));
    const Array<int> output(context, received.length, -1);
    world.all_to_all_v(input, output, {sent.counts, sent.starts},
                       {received.counts, received.starts});
    EXPECT_EQ(output.get(), received.filled(1, incoming));

    const std::size_t count = draw_count();
    std::vector<int> before;
    std::vector<int> after;
    for (std::size_t index = 0; index < count * size; ++index) {
      before.push_back(outgoing(static_cast<int>(index / count), index % count));
      after.push_back(incoming(static_cast<int>(index / count), index % count));
    }
    const Array<int> both(context, before);
    in_any_form([&](const Stream& stream) { world.all_to_all(both, both, {stream}); },
                [&] { return world.iall_to_all(both, both); });
    EXPECT_EQ(both.get(), after);
  }
}

TEST_P(Variants, FindTheirOwnCountsOfStructs) {
  // Seven bytes, so that no slice is aligned.
  using Odd = std::array<std::uint8_t, 7>;
  const auto append = [](std::vector<Odd>& list, int from, int to, std::size_t count) {
    for (std::size_t index = 0; index < count; ++index) {
      const int mark = marked(from, to, index);
      std::memcpy(&list.emplace_back()[3], &mark, sizeof(mark));
    }
  };
  Buffer received;
  const Resizable output(
      [&](std::size_t records) {
        received = context.allocate(records * sizeof(Odd), DType::bytes);
        return received.view();
      },
      sizeof(Odd));
  const auto result = [&] {
    std::vector<Odd> records(received.view().count() / sizeof(Odd));
    cast(received, records);
    return records;
  };
  for (int trial = 0; trial < trials; ++trial) {
    const std::vector counts = draw_pairs();
    std::vector<Odd> sent;
    std::vector<Odd> expected;
    std::vector<Odd> gathered;
    Sizes totals;
    for (int other = 0; other < size; ++other) {
      append(sent, rank, other, counts[rank][other]);
      append(expected, other, rank, counts[other][rank]);
      for (int to = 0; to < size; ++to) append(gathered, other, to, counts[other][to]);
      totals.push_back(std::reduce(counts[other].begin(), counts[other].end()));
    }
    const Buffer memory = context.allocate(sent.size() * sizeof(Odd), DType::bytes);
    cast(sent, memory);
    const ConstRecords input(memory, sizeof(Odd));
    EXPECT_EQ(world.all_to_all_v(input, output, counts[rank]), own_column(counts));
    EXPECT_EQ(result(), expected);
    EXPECT_EQ(world.all_gather_v(input, output), totals);
    EXPECT_EQ(result(), gathered);
    std::vector<Odd> at_root(1);
    const bool is_root = rank == trial % size;
    EXPECT_EQ(world.gather_v(sent, resizing(at_root), trial % size), is_root ? totals : Sizes());
    EXPECT_EQ(at_root, is_root ? gathered : std::vector<Odd>(1));
  }
}

TEST_P(Variants, ACustomOpNeedNotCommute) {
  // The map x -> scale x + shift. The third word gives it a size that divides no chunk.
  using Affine = std::array<std::uint32_t, 3>;
  const auto then = [](const Affine& first, const Affine& second) {
    return Affine{second[0] * first[0], (second[0] * first[1]) + second[1], first[2] + second[2]};
  };
  const ReduceOptions options{.custom = CustomOp::of<Affine>(then)};
  for (int trial = 0; trial < trials; ++trial) {
    const std::size_t slice = draw_count() / size;
    const int root = static_cast<int>(random() % size);
    std::vector<Affine> own;
    std::vector<std::vector<Affine>> prefixes;
    for (int each = 0; each < size; ++each) {
      std::vector<Affine> values(slice * size);
      for (Affine& value : values)
        std::ranges::generate(value, [&] { return draw<unsigned>() | 1; });
      if (each == rank) own = values;
      if (each > 0) std::ranges::transform(prefixes.back(), values, values.begin(), then);
      prefixes.push_back(values);
    }
    std::vector<Affine> result = own;
    world.all_reduce(result, result, options);
    EXPECT_EQ(result, prefixes.back());
    result = own;
    world.ireduce(own, result, root, options).wait();
    EXPECT_EQ(result, rank == root ? prefixes.back() : own);
    world.scan(own, result, options);
    EXPECT_EQ(result, prefixes[rank]);
    world.exclusive_scan(own, result, options);
    EXPECT_EQ(result, prefixes[std::max(rank - 1, 0)]);
    result.resize(slice);
    world.reduce_scatter(own, result, {.custom = options.custom});
    EXPECT_TRUE(
        std::ranges::equal(result, std::span(prefixes.back()).subspan(rank * slice, slice)));
  }
}

// On one node, and between nodes with small chunks, a record of each rank is more than the scratch
// memory should hold.
TEST_P(Variants, ACustomOpTakesLongRecords) {
  constexpr std::size_t kWords = 40'000;
  const auto digits_then = [](const void* left, void* right, std::size_t count) {
    const auto* const firsts = static_cast<const std::uint64_t*>(left);
    auto* const seconds = static_cast<std::uint64_t*>(right);
    for (std::size_t index = 0; index < count * kWords; ++index)
      seconds[index] |= firsts[index] << ((std::bit_width(seconds[index]) + 3) / 4 * 4);
  };
  const ReduceOptions options{.custom = CustomOp(digits_then, kWords * 8)};
  // The hexadecimal digits of the ranks from `first` to before `end`, for each of those records.
  const auto digits = [&](int first, int end, std::size_t records) {
    std::vector<std::uint64_t> words(records * kWords);
    for (std::size_t index = 0; index < words.size(); ++index) {
      for (int each = first; each < end; ++each)
        words[index] = (words[index] << 4) + 1 + ((each + (index / 999)) % 15);
    }
    return words;
  };
  const std::vector own = digits(rank, rank + 1, 3);
  const std::vector all = digits(0, size, 3);
  std::vector result = own;
  world.all_reduce(result, result, options);
  EXPECT_TRUE(result == all);
  world.scan(own, result, options);
  EXPECT_TRUE(result == digits(0, rank + 1, 3));
  world.exclusive_scan(own, result, options);
  EXPECT_TRUE(result == digits(0, std::max(rank, 1), 3));
  result = own;
  world.reduce(own, result, 0, options);
  EXPECT_TRUE(result == (rank == 0 ? all : own));
  Sizes counts(size);
  counts.front() += kWords;
  counts.back() += 2 * kWords;
  result.resize(counts[rank]);
  world.reduce_scatter_v(own, result, counts, {.custom = options.custom});
  EXPECT_TRUE(
      std::ranges::equal(result, std::span(all).subspan(rank > 0 ? kWords : 0, counts[rank])));
}

RUN_IN_ALL_PLACEMENTS(Variants);

using VariantForms = WithContext;
using Triple = std::array<int, 3>;

static_assert(Movable<Triple> && !Movable<std::span<float>> && !Movable<std::string_view> &&
              !Movable<View> && !Movable<const Records>);

TEST_F(VariantForms, RecordsOfSeveralStructsCountStructs) {
  const std::vector input(std::size_t{2} * size, Triple{rank, 1, 2});
  std::vector<Triple> output(input.size());
  const Sizes ones(size, 1);
  Sizes starts(size);
  std::iota(starts.begin(), starts.end(), 0);
  world.all_to_all_v({input, 2}, {output, 2}, {ones, starts}, {ones, starts});
  EXPECT_EQ(output.back(), (Triple{size - 1, 1, 2}));
}

TEST_F(VariantForms, AnAllToAllNeverCutsAStruct) {
  NEEDS_RANKS(size > 1 && 12 % size == 0);
  std::vector<Triple> one(1);
  EXPECT_TRUE(refused({"whole records of 12"}, [&] { world.all_to_all(one, one); }));
}

TEST_F(VariantForms, AKeptResizableFollowsItsVector) {
  std::vector<int> input(size, rank);
  std::vector<int> output(size);
  const Resizable kept = resizing(output);
  for (int step = 0; step < 2; ++step) {
    world.all_to_all_v(input, kept, Sizes(size, 1));
    input.swap(output);
  }
  EXPECT_EQ(input, std::vector(size, rank));
}

TEST_F(VariantForms, ARootWithoutASliceMayGiveAnEmptyVectorOrNothing) {
  Sizes counts(size, 1);
  counts[0] = 0;
  std::vector<float> narrow(counts[rank], 3);
  std::vector<double> whole(size - 1);
  world.gather_v(narrow, whole, counts, 0);
  world.scatter_v(whole, narrow, counts, 0);
  EXPECT_EQ(whole, std::vector<double>(size - 1, rank == 0 ? 3 : 0));
  const std::vector<double> wide(counts[rank], 4);
  world.gather_v(rank == 0 ? ConstView() : ConstView(wide), whole, counts, 0);
  EXPECT_EQ(whole, std::vector<double>(size - 1, rank == 0 ? 4 : 0));
  std::vector<int> none;
  EXPECT_NO_THROW(world.gather_v(rank == 0 ? View() : View(none), none, Sizes(size), 0));
}

using VariantErrors = WithContext;

TEST_F(VariantErrors, NameACountOrDisplacementThatCannotBeRight) {
  const Array<int> one(context, 1, rank);
  const Array<int> whole(context, size);
  const Sizes ones(size, 1);
  Sizes starts(size);
  std::iota(starts.begin(), starts.end(), 0);
  const auto gather = [&](Sizes counts, Sizes places) {
    return [&, counts = std::move(counts), places = std::move(places)] {
      world.all_gather_v(one, whole, {counts, places});
    };
  };
  const auto with_first = [](Sizes list, std::int64_t value) {
    list[0] = static_cast<std::size_t>(value);
    return list;
  };
  EXPECT_TRUE(refused({"slice 0 of the output has the displacement 99 and the count 1"},
                      gather(ones, with_first(starts, 99))));
  EXPECT_TRUE(refused({"slice 0", "displacement -1"}, gather(ones, with_first(starts, -1))));
  EXPECT_TRUE(refused({"slice 0", "negative"}, gather(with_first(ones, -1), starts)));
  EXPECT_TRUE(
      refused({std::to_string(size + 1) + " displacements"}, gather(ones, Sizes(size + 1))));
  if (size > 1) {
    EXPECT_TRUE(refused({"slice 1", "overlaps slice 0"}, gather(ones, with_first(starts, 1))));
  }
  EXPECT_TRUE(refused({"no whole number of records of 100"},
                      [&] { world.all_gather_v(one, {whole, 100}, ones); }));
  std::vector<int> both(size);
  EXPECT_TRUE(refused({"resizing it would free"},
                      [&] { std::ignore = world.all_to_all_v(both, resizing(both), ones); }));
  gather(ones, starts)();
  EXPECT_EQ(whole.get().back(), size - 1);
}

TEST_F(VariantErrors, NameAnOpThatTheDtypeLacks) {
  const auto reduce = [&](DType dtype, const ReduceOptions& options) {
    return [&, dtype, options] {
      const Buffer values = context.allocate(3, dtype);
      world.scan(values, values, options);
    };
  };
  const CustomOp of_pairs([](const void*, void*, std::size_t) {}, 8);
  EXPECT_TRUE(refused({"bit_or takes integers", "f32"}, reduce(DType::f32, {.op = Op::bit_or})));
  EXPECT_TRUE(refused({"bool has no sum"}, reduce(DType::boolean, {})));
  EXPECT_TRUE(refused({"location", "no sum"}, reduce(DType::located_f32, {})));
  EXPECT_TRUE(refused({"except by a custom op"}, reduce(DType::bytes, {})));
  EXPECT_TRUE(refused(
      {on_gpu() ? "runs on the host" : "is for i16, but the input is i32"},
      reduce(DType::i32, {.custom = CustomOp::of<std::int16_t>(
                              [](std::int16_t left, std::int16_t /*right*/) { return left; })})));
  EXPECT_TRUE(refused({"a scan has no avg"}, reduce(DType::f32, {.op = Op::avg})));
  EXPECT_TRUE(refused({"a factor is for", "i32"}, reduce(DType::i32, {.factor = 2})));
  EXPECT_TRUE(refused({on_gpu() ? "runs on the host" : "records have 8 bytes"},
                      reduce(DType::i32, {.custom = of_pairs})));
}

}  // namespace
}  // namespace meshard::test
