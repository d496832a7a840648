// Balanced cuts, process grids, and whether two strided arrays share memory.

#include <numeric>
#include <random>
#include <set>

#include "layout/aliasing.hpp"
#include "layout/distribution.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

/// Of a vector's pieces, in order.
Shape piece_lengths(const std::vector<Axis>& axes, std::int64_t length, const Layout& layout) {
  int size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  const detail::Distribution distribution({axes, size}, ranks, {length}, layout);
  Shape lengths;
  std::int64_t before = 0;
  for (const int rank : ranks) {
    EXPECT_EQ(distribution.box_of(rank).offset[0], before);
    before += lengths.emplace_back(distribution.count_of(rank));
  }
  EXPECT_EQ(before, length);
  return lengths;
}

TEST(BalancedCuts, LeaveNoRankEmpty) {
  EXPECT_EQ(piece_lengths({{"x", 16}}, 100, {{"x"}}).back(), 0);
  EXPECT_EQ(piece_lengths({{"x", 16}}, 100, Layout::balanced("x")),
            (Shape{7, 7, 7, 7, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6}));
}

TEST(BalancedCuts, DifferByAtMostOneWithTheLongerFirst) {
  for (int ranks = 1; ranks <= 12; ++ranks) {
    for (const std::int64_t length : Shape{0, 1, 5, 11, 12, 13, 100, std::int64_t{1} << 54}) {
      const Shape lengths = piece_lengths({{"x", ranks}}, length, Layout::balanced("x"));
      EXPECT_TRUE(std::ranges::is_sorted(lengths, std::greater()));
      EXPECT_LE(lengths.front() - lengths.back(), 1);
    }
  }
}

TEST(BalancedCuts, CutEachPieceThatEarlierAxesLeft) {
  const auto lengths = [](const char* split) {
    return piece_lengths({{"x", 2}, {"y", 3}}, 15, parse_split(split));
  };
  EXPECT_EQ(lengths("x:balanced+y:balanced"), (Shape{3, 3, 2, 3, 2, 2}));
  EXPECT_EQ(lengths("x:balanced+y"), (Shape{3, 3, 2, 3, 3, 1}));
  EXPECT_EQ(lengths("x:2+y:balanced"), (Shape{1, 1, 0, 5, 4, 4}));
}

TEST(BalancedCuts, AreReadAndWrittenAlike) {
  const Layout layout = parse_split("x:balanced, -, y : balanced");
  EXPECT_EQ(layout, Layout::balanced({"x", "-", "y"}));
  EXPECT_NE(layout, Layout({{"x"}, {}, {"y"}}));
  EXPECT_EQ(to_string(layout), "[x:balanced,-,y:balanced]");
  for (const char* text : {"x:balanced:3", "x:3:balanced", ":balanced", "x:even"})
    EXPECT_TRUE(refused({text, "\"dp:balanced\""}, [&] { std::ignore = parse_split(text); }));
  Cut both = Cut::balanced("x");
  both.points = {3};
  EXPECT_TRUE(refused({"\"x\" is balanced", "no cut points"},
                      [&] { piece_lengths({{"x", 2}}, 8, {{both}}); }));
}

std::vector<int> grid_sizes(const std::vector<Axis>& axes, const Shape& shape, int ranks) {
  std::vector<int> sizes;
  for (const Axis& axis : choose_grid(axes, shape, ranks)) sizes.push_back(axis.size);
  return sizes;
}

/// Adds up the faces of the ranks' boxes, which grow with the surface of the cuts.
auto cost_of_grid(const std::vector<int>& sizes, const Shape& shape, int ranks) {
  int idle = 0;
  std::int64_t surface = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    Shape box;
    for (int dim = 0, left = rank; dim < std::ssize(sizes); left /= sizes[dim++])
      box.push_back((shape[dim] + (left % sizes[dim])) / sizes[dim]);
    const std::int64_t cells = element_count(box);
    idle += cells == 0 ? 1 : 0;
    for (const std::int64_t side : box) surface += cells == 0 ? 0 : cells / side;
  }
  return std::tuple(idle, surface, std::vector(sizes.rbegin(), sizes.rend()));
}

/// Tries every list of sizes. The result is empty if none fits.
std::vector<int> best_of_all_grids(const std::vector<Axis>& axes, const Shape& shape, int ranks) {
  std::vector<std::vector<int>> grids = {{}};
  const auto product = [](const std::vector<int>& sizes) {
    return std::reduce(sizes.begin(), sizes.end(), 1, std::multiplies());
  };
  for (const Axis& axis : axes) {
    for (const std::vector<int>& start : std::exchange(grids, {})) {
      for (int size = 1; size * product(start) <= ranks; ++size) {
        if (axis.size == kRest || axis.size == size) grids.emplace_back(start).push_back(size);
      }
    }
  }
  std::erase_if(grids, [&](const std::vector<int>& sizes) { return product(sizes) != ranks; });
  if (grids.empty()) return {};
  return std::ranges::min(
      grids, {}, [&](const std::vector<int>& sizes) { return cost_of_grid(sizes, shape, ranks); });
}

TEST(ProcessGrids, AreTheBestOfAll) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 72);
    std::vector<Axis> axes;
    Shape shape;
    for (auto left = 1 + (random() % 4); left > 0; --left) {
      const int size = random() % 6 == 0 ? 1 + static_cast<int>(random() % 3) : kRest;
      axes.push_back({"x" + std::to_string(left), size});
      const std::uint64_t most = random() % 2 == 0 ? 8 : 100;
      shape.push_back(random() % 4 == 0 ? 16 : static_cast<std::int64_t>(random() % most));
    }
    SCOPED_TRACE(detail::describe_axes(axes) + " for " + testing::PrintToString(shape) + " on " +
                 std::to_string(ranks));
    const std::vector<int> best = best_of_all_grids(axes, shape, ranks);
    if (best.empty()) {
      ASSERT_TRUE(refused({"no grid"}, [&] { grid_sizes(axes, shape, ranks); }));
    } else {
      ASSERT_EQ(grid_sizes(axes, shape, ranks), best);
    }
  }
}

TEST(ProcessGrids, CutTheLongSidesAndThenTheEarlyDimensions) {
  EXPECT_EQ(choose_grid(parse_axes("x,y,z"), {64, 64, 64}, 12), parse_axes("x=3,y=2,z=2"));
  EXPECT_EQ(choose_grid(parse_axes("x,y,z"), {8, 8, 1000}, 12), parse_axes("x=1,y=1,z=12"));
  EXPECT_EQ(choose_grid(parse_axes("x,y,z=1"), {64, 64, 64}, 12), parse_axes("x=4,y=3,z=1"));
}

TEST(ProcessGrids, AreFoundForMillionsOfRanks) {
  EXPECT_EQ(grid_sizes(parse_axes("x,y,z"), Shape(3, 10'000), 1'000'000), std::vector(3, 100));
  // This number can be written as eight factors in a billion ways, too many to try.
  EXPECT_EQ(grid_sizes(parse_axes("a,b,c,d,e,f,g,h"), Shape(8, 100), 14'414'400),
            (std::vector{13, 11, 9, 8, 8, 7, 5, 5}));
}

TEST(ProcessGrids, BadRequestsAreNamed) {
  const auto is_refused = [](const char* axes, const Shape& shape, int ranks, const char* part) {
    return refused({part}, [&] { grid_sizes(parse_axes(axes), shape, ranks); });
  };
  EXPECT_TRUE(is_refused("x,y", {4, 4, 4}, 4, "the shape is [4, 4, 4]"));
  EXPECT_TRUE(is_refused("x,y", {4, -4}, 4, "negative"));
  EXPECT_TRUE(is_refused("x,y", {4, 4}, 0, "ranks, and not 0"));
  EXPECT_TRUE(is_refused("x=3,y", {4, 4}, 4, "has 4 ranks"));
  EXPECT_TRUE(is_refused("x=0,y", {4, 4}, 4, "no grid x=0"));
}

struct Section {
  static Section draw(std::mt19937_64& random) {
    Section section{.dtype = std::array{DType::u8, DType::f16, DType::f32}[random() % 3],
                    .first_byte = random() % 60};
    for (auto left = random() % 4; left > 0; --left) {
      section.shape.push_back(1 + static_cast<std::int64_t>(random() % 5));
      section.strides.push_back(1 + static_cast<std::int64_t>(random() % 30));
    }
    return section;
  }

  [[nodiscard]] std::set<std::size_t> bytes() const {
    std::set<std::size_t> all;
    for (std::size_t byte = 0; byte < size_of(dtype); ++byte) all.insert(first_byte + byte);
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      for (const std::size_t start : std::exchange(all, {})) {
        for (std::int64_t index = 0; index < shape[dim]; ++index)
          all.insert(start + (index * strides[dim] * size_of(dtype)));
      }
    }
    return all;
  }

  /// Only the address of the first element is used, so the memory need not hold the others.
  [[nodiscard]] std::optional<bool> shares_with(const Section& other) const {
    const std::array<std::byte, 256> memory{};
    return detail::share_bytes(
        {{&memory.at(first_byte), 1, dtype}, shape, strides},
        {{&memory.at(other.first_byte), 1, other.dtype}, other.shape, other.strides});
  }

  DType dtype = DType::u8;
  std::size_t first_byte = 0;
  Shape shape{};
  Shape strides{};
};

TEST(Aliasing, MatchesAListOfAllBytes) {
  std::mt19937_64 random(1);
  std::array<int, 2> answers{};
  for (int trial = 0; trial < 10'000; ++trial) {
    const Section first = Section::draw(random);
    const Section second = Section::draw(random);
    const std::set<std::size_t> taken = first.bytes();
    const bool shares =
        std::ranges::any_of(second.bytes(), [&](std::size_t byte) { return taken.contains(byte); });
    ASSERT_EQ(first.shares_with(second), shares) << "trial " << trial;
    ++answers[shares ? 1 : 0];
  }
  EXPECT_GT(std::ranges::min(answers), 2000);
}

TEST(Aliasing, IsDecidedForSectionsOfLargeArrays) {
  // Columns, and then rows, of a matrix of three columns.
  constexpr std::int64_t kRows = 1'000'000'000;
  const Section positions{DType::u8, 0, {kRows, 2}, {3, 1}};
  EXPECT_EQ(positions.shares_with({DType::u8, 2, {kRows}, {3}}), false);
  EXPECT_EQ(positions.shares_with({DType::u8, 1, {kRows}, {3}}), true);
  const Section even_rows{DType::u8, 0, {kRows / 2, 3}, {6, 1}};
  EXPECT_EQ(even_rows.shares_with({DType::u8, 3, {kRows / 4, 3}, {12, 1}}), false);
  EXPECT_EQ(even_rows.shares_with({DType::u8, 3, {kRows / 3, 3}, {9, 1}}), true);
  // A coarse grid on the even points of a cube, and one on its odd points.
  constexpr std::int64_t kSide = 4097;
  const Section even{DType::u8, 0, Shape(3, 2048), {2 * kSide * kSide, 2 * kSide, 2}};
  EXPECT_EQ(even.shares_with({DType::u8, 1, Shape(3, 1024), {4 * kSide * kSide, 4 * kSide, 4}}),
            false);
}

TEST(Aliasing, GivesUpInsteadOfSearchingForLong) {
  // The two would first meet after ten million elements.
  const Section first{DType::u8, 0, {5'000'000}, {20'000'001}};
  EXPECT_EQ(first.shares_with({DType::u8, 1, {5'000'000}, {20'000'003}}), std::nullopt);
}

}  // namespace
}  // namespace meshard::test
