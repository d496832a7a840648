#include "layout/distribution.hpp"

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

using detail::Distribution;

Distribution distribute(const std::vector<Axis>& axes, const Shape& shape, const Layout& layout) {
  int size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {{axes, size}, ranks, shape, layout};
}

/// Each rank's first index and length in the first dimension.
std::vector<std::pair<int, int>> runs_of(const Distribution& distribution) {
  std::vector<std::pair<int, int>> runs;
  for (const int rank : distribution.ranks()) {
    const Box box = distribution.box_of(rank);
    runs.emplace_back(box.offset[0], box.shape[0]);
  }
  return runs;
}

using Runs = std::vector<std::pair<int, int>>;

TEST(Distributions, MatchDTensor) {
  std::ifstream file(test_data() / "dtensor_layouts.jsonl");
  int cases = 0;
  for (std::string line; std::getline(file, line); ++cases) {
    SCOPED_TRACE(line);
    const nlohmann::json expected = nlohmann::json::parse(line);
    std::vector<Axis> axes;
    for (const auto& axis : expected["mesh"]) axes.push_back({axis[0], axis[1]});
    Split split;
    for (const std::vector<std::string> names : expected["split"])
      split.emplace_back(names.begin(), names.end());
    const Distribution distribution = distribute(axes, expected["shape"], split);
    ASSERT_EQ(distribution.ranks().size(), expected["ranks"].size());
    for (const int rank : distribution.ranks()) {
      const nlohmann::json& box = expected["ranks"][rank];
      EXPECT_EQ(distribution.box_of(rank).shape, box["shape"].get<Shape>());
      EXPECT_EQ(distribution.count_of(rank) > 0 ? nlohmann::json(distribution.box_of(rank).offset)
                                                : nullptr,
                box["offset"]);
    }
  }
  EXPECT_EQ(cases, 204);
}

TEST(Distributions, TakePyTorchsRoles) {
  const std::vector<Axis> axes = {{"a", 2}, {"b", 3}, {"c", 2}, {"d", 2}, {"e", 2}};
  EXPECT_EQ(distribute(axes, {4, 9}, {Shard(-1), Partial(Op::max), Shard(1), Replicate(), Shard(0)})
                .layout(),
            Layout({{"e"}, {"a", "c"}}).with_partial("b", Op::max));
  EXPECT_EQ(distribute(axes, {4, 9}, {}).layout(), Layout({{}, {}}));
  EXPECT_EQ(distribute({{"a", 2}}, {}, {Partial()}).layout(), Layout().with_partial("a"));
}

TEST(Distributions, CutPointsAreIndicesOfTheWholeDimension) {
  EXPECT_EQ(runs_of(distribute({{"x", 4}}, {14}, {{Cut("x", {2, 2, 9})}})),
            (Runs{{0, 2}, {2, 0}, {2, 7}, {9, 5}}));
  const Distribution nested = distribute({{"x", 2}, {"y", 2}}, {10}, {{"x", Cut("y", {1, 9})}});
  EXPECT_EQ(runs_of(nested), (Runs{{0, 1}, {1, 4}, {5, 4}, {9, 1}}));
  EXPECT_EQ(nested.padded_count(), 4);
  EXPECT_EQ(runs_of(distribute({{"x", 2}, {"y", 2}}, {10}, {{Cut("x", {3}), "y"}})),
            (Runs{{0, 2}, {2, 1}, {3, 4}, {7, 3}}));
}

TEST(Distributions, TheLargestShapeDoesNotOverflow) {
  const std::int64_t most = std::int64_t{1} << 54;
  EXPECT_EQ(distribute({{"x", 3}}, {most}, {{"x"}}).box_of(2).shape[0], (most / 3) - 1);
}

TEST(Distributions, BadLayoutsAreNamed) {
  const auto is_refused = [](const Shape& shape, const Layout& layout,
                             std::initializer_list<std::string> parts) {
    return refused(parts, [&] { distribute({{"dp", 3}, {"tp", 2}}, shape, layout); });
  };
  EXPECT_TRUE(is_refused({8}, {{"dp", "dp"}}, {"[dp+dp] uses the axis \"dp\" twice"}));
  EXPECT_TRUE(is_refused({8, 8}, {{"tp"}, {"tp"}}, {"\"tp\" twice"}));
  EXPECT_TRUE(is_refused({8}, Layout({{"tp"}}).with_partial("tp"), {"\"tp\" twice"}));
  EXPECT_TRUE(is_refused({8}, {{"pp"}}, {"unknown axis \"pp\"", "dp=3,tp=2"}));
  EXPECT_TRUE(is_refused({8}, Layout().with_partial("pp"), {"unknown axis \"pp\""}));
  EXPECT_TRUE(is_refused({8, 4}, {{"dp"}}, {"[dp] is for 1 dimension", "[8, 4] has 2"}));
  EXPECT_TRUE(is_refused({}, {{}}, {"[-] is for 1 dimension", "[] has 0"}));
  EXPECT_TRUE(
      is_refused({1LL << 40, 1LL << 40}, {}, {"[1099511627776, 1099511627776]", "too many"}));
  EXPECT_TRUE(is_refused({-1}, {}, {"negative"}));
  EXPECT_TRUE(is_refused(Shape(9, 1), {}, {"9 dimensions", "at most 8"}));
  EXPECT_TRUE(is_refused({8}, {Shard(0)}, {"[Shard(0)] has 1 role", "dp=3,tp=2"}));
  EXPECT_TRUE(is_refused({8}, {Shard(1), Replicate()}, {"shards dimension 1", "has 1 dimension"}));
  EXPECT_TRUE(is_refused({8}, {Shard(-2), Replicate()}, {"shards dimension -2"}));
  EXPECT_TRUE(is_refused({8}, {Partial(Op::prod), Replicate()}, {"\"dp\" is partial by prod"}));
  EXPECT_TRUE(is_refused({8}, {Partial(), Partial(Op::min)}, {"mixes sum with min"}));
  EXPECT_TRUE(is_refused({8}, {{Cut("dp", {3})}}, {"\"dp\" has 1 cut point, but needs 2"}));
  EXPECT_TRUE(is_refused({8}, {{"dp", Cut("tp", {3})}}, {"needs 3 to cut each of 3 pieces"}));
  EXPECT_TRUE(is_refused({8}, {{Cut("dp", {5, 3})}}, {"dimension 0 at 3", "from 5 to 8"}));
  EXPECT_TRUE(is_refused({8}, {{Cut("tp", {9})}}, {"at 9", "from 0 to 8"}));
}

TEST(Splits, AreReadAndWrittenAlike) {
  const Layout layout = parse_split("tp + dp, -,x:3:7");
  EXPECT_EQ(layout, Layout({{"tp", "dp"}, {}, {Cut("x", {3, 7})}}));
  EXPECT_EQ(to_string(layout.with_partial("y", Op::avg)), "[tp+dp,-,x:3:7] partial y=avg");
  EXPECT_TRUE(parse_split("").empty());
  for (const char* text : {"dp,", "dp+", "-+dp", "dp:x", "dp:", "dp;tp"}) {
    EXPECT_TRUE(refused({text, "\"tp+dp\""}, [&] { std::ignore = parse_split(text); }));
  }
}

}  // namespace
}  // namespace meshard::test
