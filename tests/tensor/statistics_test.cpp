// Sums and extremes against the exact reference. All ranks draw the same tensors from one seed, and
// each draws the strides of its own memory from another.

#include "support/exact.hpp"
#include "support/spread.hpp"
#include "tensor/encoding.hpp"
#include "tensor/helpers.hpp"

namespace meshard::test {
namespace {

using exact::Numbers;
using exact::same_bits;

/// Of complex numbers, whose parts alternate.
Numbers every_other(const Numbers& parts, std::size_t first) {
  Numbers taken;
  for (std::size_t index = first; index < parts.size(); index += 2) taken.push_back(parts[index]);
  return taken;
}

StatisticValue extreme_in(const Numbers& values, const Shape& shape, Statistic::Kind kind) {
  if (values.empty()) return {};
  const bool is_norm = kind == Statistic::Kind::max_norm;
  const auto order = kind == Statistic::Kind::min ? exact::negated : exact::itself;
  auto index =
      static_cast<std::int64_t>(exact::first_largest(values, is_norm ? exact::magnitude : order));
  StatisticValue found{
      .value = static_cast<double>(is_norm ? std::abs(values[index]) : values[index]),
      .place = Shape(shape.size())};
  for (std::size_t dim = shape.size(); dim-- > 0; index /= shape[dim])
    found.place[dim] = index % shape[dim];
  return found;
}

StatisticValue complex_dot_of(const Numbers& x, const Numbers& y) {
  exact::Sum imaginary;
  for (std::size_t index = 0; index < x.size(); index += 2) {
    imaginary.add(x[index], y[index + 1]);
    imaginary.add(-x[index + 1], y[index]);
  }
  return {exact::sum_of(x, y).divided_by(1), imaginary.divided_by(1)};
}

StatisticValue reference_for(const Statistic& statistic, const exact::Factors& factors) {
  using Kind = Statistic::Kind;
  const auto& [x, y] = factors;
  const Shape& shape = statistic.tensor.shape();
  const bool has_parts = is_complex(statistic.tensor.dtype());
  if (statistic.kind >= Kind::max_norm) return extreme_in(x, shape, statistic.kind);
  if (statistic.kind == Kind::norm) return {exact::sum_of(x, x).square_root()};
  if (statistic.kind == Kind::dot)
    return has_parts ? complex_dot_of(x, y) : StatisticValue{exact::sum_of(x, y).divided_by(1)};
  const std::int64_t count = statistic.kind == Kind::mean ? element_count(shape) : 1;
  if (!has_parts) return {exact::sum_of(x).divided_by(count)};
  return {exact::sum_of(every_other(x, 0)).divided_by(count),
          exact::sum_of(every_other(x, 1)).divided_by(count)};
}

void expect_same_statistic(const StatisticValue& found, const StatisticValue& expected) {
  EXPECT_TRUE(same_bits(found.value, expected.value));
  EXPECT_TRUE(same_bits(found.imaginary, expected.imaginary));
  EXPECT_EQ(found.place, expected.place);
}

class Statistics : public Tensors {
 protected:
  /// With storage of its own or on memory with gaps, and with ghost cells or without. Whatever is
  /// no element holds NaN, or an integer of all ones.
  DistTensor lay_out(const Mesh& mesh, const Spread& spread, DType dtype, const Numbers& whole) {
    Ghosts ghosts;
    if (!spread.shape.empty() && random() % 3 == 0) ghosts.width = {1};
    DistTensor tensor;
    View memory;
    if (random() % 2 == 0) {
      tensor = DistTensor(mesh, spread.shape, dtype, spread.layout, {.ghosts = ghosts});
      memory = tensor.storage_with_ghosts();
    } else {
      const LocalArray array = draw_array(spread.box(rank).shape, dtype, ghosts);
      tensor = DistTensor::wrap(mesh, spread.shape, spread.layout, array);
      memory = array.data;
    }
    std::vector<std::byte> bytes(memory.bytes(), std::byte{0xFF});
    const std::vector<std::int64_t> elements = spread.elements(rank);
    const DType real = real_of(dtype);
    const std::size_t parts = is_complex(dtype) ? 2 : 1;
    for (std::size_t index = 0; index < elements.size(); ++index) {
      std::size_t place =
          static_cast<std::byte*>(tensor.storage().data()) - static_cast<std::byte*>(memory.data());
      const Shape& sizes = tensor.box().shape;
      for (std::size_t dim = sizes.size(), left = index; dim-- > 0; left /= sizes[dim])
        place += left % sizes[dim] * tensor.strides()[dim] * size_of(dtype);
      for (std::size_t part = 0; part < parts; ++part) {
        exact::store(whole[(elements[index] * parts) + part], real,
                     &bytes[place + (part * size_of(real))]);
      }
    }
    if (!elements.empty()) cast({bytes.data(), memory.count(), dtype}, memory);
    return tensor;
  }

  /// Spread evenly over all ranks.
  DistTensor vector_of(const Numbers& values, DType dtype = DType::f64) {
    const Spread spread{{{{"a", size}}, line.ranks()}, {std::ssize(values)}, Layout::balanced("a")};
    return lay_out(Mesh(context, spread.grid.axes), spread, dtype, values);
  }

  void try_one(const Grid& grid, const Mesh& mesh, DType of_x, DType of_y) {
    const Shape shape = draw_shape(random, random() % 4 == 0 ? 3000 : 100);
    const Spread spread = Spread::draw(random, grid, shape, {});
    SCOPED_TRACE(testing::Message() << name_of(of_x) << " by " << name_of(of_y) << ", " << spread);
    const exact::Factors factors = exact::draw_factors(
        random, real_of(of_x), real_of(of_y), element_count(shape) * (is_complex(of_x) ? 2 : 1));
    const DistTensor x = lay_out(mesh, spread, of_x, factors.x);
    const DistTensor y = lay_out(mesh, spread, of_y, factors.y);
    std::vector all = {Statistic::sum(x), Statistic::mean(x), Statistic::dot(x, y),
                       Statistic::norm(x)};
    if (!is_complex(of_x)) all.push_back(Statistic::norm(x, Norm::max));
    if (!is_complex(of_x) && !factors.x.empty())
      all.insert(all.end(), {Statistic::min(x), Statistic::max(x)});
    std::ranges::shuffle(all, random);
    const std::vector<StatisticValue> values = evaluate(all);
    ASSERT_EQ(values.size(), all.size());
    for (std::size_t index = 0; index < all.size(); ++index) {
      SCOPED_TRACE(testing::Message() << "kind " << static_cast<int>(all[index].kind));
      expect_same_statistic(values[index], mesh.contains(rank) ? reference_for(all[index], factors)
                                                               : StatisticValue{exact::kNaN});
    }
  }

  void try_on_random_meshes(const std::vector<std::pair<DType, DType>>& dtypes) {
    for (int index = 0; index < 3; ++index) {
      const Grid grid = Grid::draw(random, size, index < 2);
      const Mesh mesh(context, grid.axes, {grid.ranks});
      for (const auto& [of_x, of_y] : dtypes) try_one(grid, mesh, of_x, of_y);
    }
  }

  std::mt19937_64 random{(test_seed() * 100) + size};

 private:
  LocalArray draw_array(const Shape& part, DType dtype, const Ghosts& ghosts) {
    std::vector<std::size_t> order(part.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (own_random_() % 3 == 0) std::ranges::shuffle(order, own_random_);
    const auto gap = [&] { return static_cast<std::int64_t>(own_random_() % 2); };
    LocalArray array{
        .data = {}, .shape = part, .strides = Shape(part.size()), .first = gap(), .ghosts = ghosts};
    std::int64_t reach = own_random_() % 8 == 0 ? 2 : 1;
    for (const std::size_t dim : order) {
      array.strides[dim] = reach;
      reach *= part[dim] + (ghosts.width.empty() ? 0 : 2) + gap();
    }
    array.data = buffers_.emplace_back(context.allocate(array.first + reach + 1, dtype));
    return array;
  }

  std::mt19937_64 own_random_{random() + rank};
  std::vector<Buffer> buffers_;
};

TEST_F(Statistics, OfDoublesMatchTheReferenceOnAnyMesh) {
  try_on_random_meshes(std::vector(20, std::pair(DType::f64, DType::f64)));
}

TEST_F(Statistics, OfAllDTypesMatchTheReferenceOnAnyMesh) {
  std::vector<std::pair<DType, DType>> dtypes;
  for (const DType of_x : {DType::c64, DType::c128}) {
    for (const DType of_y : {DType::c64, DType::c128}) dtypes.emplace_back(of_x, of_y);
  }
  for (const DType dtype : kFloatDTypes) dtypes.emplace_back(dtype, kFloatDTypes[random() % 4]);
  for (const DType dtype : exact::kIntegerDTypes) dtypes.emplace_back(dtype, dtype);
  try_on_random_meshes(dtypes);
}

TEST_F(Statistics, KnownCasesRoundOnce) {
  for (const auto& [name, x, y, result] : exact::known_dots()) {
    const DistTensor first = vector_of(x);
    EXPECT_TRUE(same_bits(y.empty() ? first.sum() : first.dot(vector_of(y)), result)) << name;
  }
}

TEST_F(Statistics, LongRunsOverflowNoAccumulator) {
  const DistTensor tensor(line, {100'003}, DType::f64, {{"x"}});
  for (const double value : {0x1.fffffffffffffp959, -exact::kLargest}) {
    tensor.fill([&](Index /*at*/) { return value; });
    EXPECT_EQ(tensor.mean(), value);
  }
}

TEST_F(Statistics, TiesGoToTheFirstPlaceWhicheverRankHoldsIt) {
  std::vector<int> backwards = line.ranks();
  std::ranges::reverse(backwards);
  const Mesh mesh(context, {{"x", kRest}}, {backwards});
  for (const Layout& layout : {Layout(), Layout({Shard(0)}), Layout({Shard(1)})}) {
    const DistTensor tensor(mesh, {9, 700}, DType::f32, layout);
    // By columns, the first place lies in the last piece, and later places in all the others.
    tensor.fill([](Index at) {
      if ((at[0] * 700) + at[1] < 1398) return 1;
      return at[1] % 2 == 0 ? -7 : 7;
    });
    expect_same_statistic(tensor.min(), {.value = -7, .place = {1, 698}});
    expect_same_statistic(tensor.max(), {.value = 7, .place = {1, 699}});
    expect_same_statistic(evaluate({Statistic::norm(tensor, Norm::max)})[0],
                          {.value = 7, .place = {1, 698}});
  }
}

TEST_F(Statistics, ExtremesOrderZerosAndPreferNaN) {
  const DistTensor zeros = vector_of({0.0, -0.0, 0.0, -0.0});
  expect_same_statistic(zeros.min(), {.value = -0.0, .place = {1}});
  expect_same_statistic(vector_of({-0.0, -0.0, 0.0}).max(), {.value = 0, .place = {2}});
  const DistTensor broken =
      vector_of({-exact::kInfinite, exact::kInfinite, -std::nanl(""), std::nanl("")});
  expect_same_statistic(broken.min(), {.value = exact::kNaN, .place = {2}});
  expect_same_statistic(broken.max(), {.value = exact::kNaN, .place = {2}});
}

TEST_F(Statistics, OfNoElements) {
  const DistTensor empty(line, {5, 0}, DType::f64, {Shard(0)});
  EXPECT_TRUE(same_bits(empty.sum(), 0));
  EXPECT_TRUE(same_bits(empty.dot(empty), 0));
  EXPECT_TRUE(same_bits(empty.norm(), 0));
  EXPECT_TRUE(same_bits(empty.norm(Norm::max), 0));
  EXPECT_TRUE(same_bits(empty.mean(), exact::kNaN));
  EXPECT_TRUE(evaluate({}).empty());
  EXPECT_TRUE(refused({"[5, 0] has no elements"}, [&] { std::ignore = empty.min(); }));
}

TEST_F(Statistics, TheApplicationsFloatModeChangesNothing) {
  NEEDS_HOST("the simulated GPU would compute in that mode too");
  const Numbers tiny = {0x1p-149, 0x3p-149, -0x1p-148};
  // Their nearest f64 lie on either side of them.
  const Numbers long_integers = {0x1p62L + 1, -0x1p62L - 1023};
  for (const auto& [values, dtype] : {std::pair(tiny, DType::f32), {long_integers, DType::i64}}) {
    const DistTensor x = vector_of(values, dtype);
    const std::vector all = {Statistic::mean(x), Statistic::norm(x), Statistic::norm(x, Norm::max),
                             Statistic::min(x), Statistic::max(x)};
    for (const int direction : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
      std::optional<exact::OddFloatMode> mode(direction);
      const std::vector<StatisticValue> found = evaluate(all);
      mode.reset();
      for (std::size_t index = 0; index < all.size(); ++index)
        expect_same_statistic(found[index], reference_for(all[index], {values, {}}));
    }
  }
}

TEST_F(Statistics, SeveralShareOneCollective) {
  const DistTensor x = counting(line, {3, 3}, {Shard(0)});
  const DistTensor y = vector_of({3, -4}, DType::i32);
  const std::uint64_t before = world.counters().calls;
  const std::vector<StatisticValue> values =
      evaluate({Statistic::dot(x, x), Statistic::min(y), Statistic::norm(y), Statistic::mean(x)});
  EXPECT_EQ(world.counters().calls - before, 1U);
  ASSERT_EQ(values.size(), 4U);
  expect_same_statistic(values[0], {204});
  expect_same_statistic(values[1], {.value = -4, .place = {1}});
  expect_same_statistic(values[2], {5});
  expect_same_statistic(values[3], {4});
}

TEST_F(Statistics, WhatHasNoValueIsRefused) {
  const DistTensor x = counting(line, {4, 6}, {Shard(0)});
  const auto is_refused = [](std::initializer_list<std::string> parts, const Statistic& statistic) {
    return refused(parts, [&] { std::ignore = evaluate({statistic}); });
  };
  const auto like_x = [&](DType dtype) { return DistTensor(line, {4, 6}, dtype, {Shard(0)}); };
  EXPECT_TRUE(is_refused({"lie alike", "f32 [4, 6]", "f32 [6, 4]"},
                         Statistic::dot(x, counting(line, {6, 4}, {Shard(0)}))));
  EXPECT_TRUE(is_refused({"has f32 and i32"}, Statistic::dot(x, like_x(DType::i32))));
  EXPECT_TRUE(is_refused({"has c64 and f32"}, Statistic::dot(like_x(DType::c64), x)));
  EXPECT_TRUE(is_refused({"f8_e4m3 has no arithmetic"}, Statistic::sum(like_x(DType::f8_e4m3))));
  EXPECT_TRUE(is_refused({"complex numbers have no min"}, Statistic::max(like_x(DType::c64))));
  EXPECT_TRUE(is_refused({"partial axes", "redistribute"},
                         Statistic::sum(DistTensor(line, {4}, DType::f32, {Partial()}))));
  EXPECT_TRUE(is_refused({"kind of statistic is unknown"}, {static_cast<Statistic::Kind>(99), x}));
  EXPECT_TRUE(
      refused({"is complex", "evaluate"}, [&] { std::ignore = like_x(DType::c128).sum(); }));
  if (size > 1) {
    EXPECT_TRUE(is_refused({"lie alike", "[x,-]", "[-,x]"},
                           Statistic::dot(x, counting(line, {4, 6}, {Shard(1)}))));
    const DistTensor on_one(Mesh(context, {{"x", 1}}, {.ranks = {0}}), {4}, DType::f32);
    EXPECT_TRUE(refused({"on the same ranks"}, [&] {
      std::ignore = evaluate({Statistic::sum(x), Statistic::sum(on_one)});
    }));
  }
  EXPECT_EQ(x.sum(), 276);
}

TEST_F(Statistics, RanksThatAskForDifferentOnesAreTold) {
  NEEDS_RANKS(size > 1);
  const DistTensor x = counting(line, {8}, {{"x"}});
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"different statistics"},
                    [&] { std::ignore = rank == 0 ? x.sum() : x.mean(); }));
}

using PlacedStatistics = Placed;

// In each placement, the ranks' shares meet in another order.
TEST_P(PlacedStatistics, MergeAlikeOnAndBetweenNodes) {
  std::mt19937_64 random(test_seed());
  const Mesh mesh(context, {{"x", kRest}});
  std::vector<Statistic> all;
  std::vector<StatisticValue> expected;
  for (int index = 0; index < 12; ++index) {
    const exact::Factors factors = exact::draw_factors(random, DType::f64, DType::f64, 40);
    const DistTensor x(mesh, {40}, DType::f64, Layout::balanced("x"));
    x.fill([&](Index at) { return static_cast<double>(factors.x[at[0]]); });
    for (const Statistic& each : {Statistic::sum(x), Statistic::min(x), Statistic::norm(x)})
      expected.push_back(reference_for(all.emplace_back(each), factors));
  }
  const std::vector<StatisticValue> found = evaluate(all);
  for (std::size_t index = 0; index < all.size(); ++index)
    expect_same_statistic(found[index], expected[index]);
}

RUN_IN_ALL_PLACEMENTS(PlacedStatistics);

}  // namespace
}  // namespace meshard::test
