#include <gtest/gtest.h>

#include <numeric>

#include "layout/boxes.hpp"
#include "layout/mesh_shape.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using detail::FlatRange;
using detail::MeshShape;

std::vector<FlatRange> ranges_of(const Shape& shape, const std::vector<Box>& boxes) {
  std::vector<FlatRange> ranges;
  for (const Box& box : boxes) {
    std::int64_t before = 0;
    detail::for_each_run(shape, box, {0, element_count(box.shape)}, [&](FlatRange run) {
      EXPECT_EQ(detail::elements_before(shape, box, run.begin), before);
      before += run.count;
      EXPECT_EQ(detail::elements_before(shape, box, run.begin + run.count), before);
      if (ranges.empty() || ranges.back().begin + ranges.back().count != run.begin)
        ranges.push_back({run.begin, 0});
      ranges.back().count += run.count;
    });
  }
  return ranges;
}

TEST(Boxes, ARangeIsAHeadABodyAndATail) {
  const std::vector<Box> expected = {{{0, 3}, {1, 1}}, {{1, 0}, {2, 4}}, {{3, 0}, {1, 2}}};
  EXPECT_EQ(detail::boxes_of_range({5, 4}, {3, 11}), expected);
  EXPECT_EQ(detail::boxes_of_range({}, {0, 1}), std::vector<Box>{Box{}});
  EXPECT_TRUE(detail::boxes_of_range({0, 3}, {0, 0}).empty());
}

TEST(Boxes, EveryRangeComesBackWhole) {
  for (const Shape& shape : {Shape{7}, Shape{3, 5}, Shape{2, 1, 4}, Shape{3, 2, 2, 3}}) {
    const std::int64_t total = element_count(shape);
    for (std::int64_t begin = 0; begin < total; ++begin) {
      for (std::int64_t count = 1; begin + count <= total; ++count) {
        const std::vector<Box> boxes = detail::boxes_of_range(shape, {begin, count});
        ASSERT_LT(boxes.size(), 2 * shape.size());
        for (const Box& box : boxes) ASSERT_TRUE(detail::lies_inside(box, shape));
        ASSERT_EQ(ranges_of(shape, boxes), (std::vector<FlatRange>{{begin, count}}));
      }
    }
  }
}

TEST(Boxes, AnInnerBoxIsARangeForEachRow) {
  EXPECT_EQ(ranges_of({2, 3, 9}, {{{0, 1, 5}, {2, 2, 4}}}),
            (std::vector<FlatRange>{{14, 4}, {23, 4}, {41, 4}, {50, 4}}));
  EXPECT_TRUE(ranges_of({3, 9}, {{{1, 2}, {2, 0}}}).empty());
  EXPECT_FALSE(detail::lies_inside({{2, 0}, {2, 9}}, {3, 9}));
  EXPECT_FALSE(detail::lies_inside({{-1, 0}, {1, 9}}, {3, 9}));
  EXPECT_FALSE(detail::lies_inside({{0}, {3}}, {3, 9}));
}

TEST(MeshShape, IsRowMajorAndInfersOneSize) {
  const MeshShape mesh({{"rep", 2}, {"dp", kRest}, {"tp", 2}}, 12);
  EXPECT_EQ(mesh.size("dp"), 3);
  EXPECT_EQ(mesh.coordinate(9, "rep"), 1);
  EXPECT_EQ(mesh.coordinate(9, "dp"), 1);
  EXPECT_EQ(mesh.coordinate(9, "tp"), 1);
  EXPECT_EQ(mesh.slice(9, {"dp"}), (std::vector{7, 9, 11}));
  EXPECT_EQ(mesh.slice(9, {"rep", "tp"}), (std::vector{2, 3, 8, 9}));
  EXPECT_EQ(mesh.slice(9, {"tp", "rep"}), (std::vector{2, 8, 3, 9}));
}

TEST(MeshShape, RefusesWhatDoesNotFit) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"dp=4", "dp=4 needs 4 ranks, but the world has 6"},
      {"dp=2", "needs 2 ranks"},
      {"dp,tp=4", "needs a multiple of 4 ranks, but the world has 6"},
      {"dp,tp", "only one can be inferred"},
      {"dp=2,dp=3", "\"dp\" twice"},
      {"dp=0", "has size 0"},
      {"dp=-6", "has size -6"},
      {"d p=6", "cannot name an axis"},
      {"a=65536,b=65536,c=6", "more ranks than MPI can count"},
      {"dp=six", "entry \"dp=six\""},
      {"dp=6,", "entry \"\""},
      {"dp=99999999999", "entry"},
      {"dp=2=3", "entry"}};
  for (const auto& entry : cases) {
    EXPECT_TRUE(refused({entry.second}, [&] { MeshShape(parse_axes(entry.first), 6); }));
  }
  EXPECT_TRUE(refused({"at least one axis"}, [] { MeshShape({}, 1); }));

  const MeshShape mesh(parse_axes(" dp = 3, tp "), 6);
  EXPECT_TRUE(
      refused({"unknown axis \"pp\"", "dp=3,tp=2"}, [&] { std::ignore = mesh.size("pp"); }));
  EXPECT_TRUE(refused({"named twice"}, [&] { std::ignore = mesh.slice(0, {"dp", "dp"}); }));
}

}  // namespace
}  // namespace meshard::test
