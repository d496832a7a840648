#include <numeric>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class Meshes : public WithContext {
 protected:
  /// Who really answers in a group.
  std::vector<int> roll_call(const Group& group) {
    const Array<int> answers(context, group.size(), rank);
    group.all_gather(answers.slice(group.rank(), 1), answers);
    EXPECT_EQ(answers.get(), group.ranks());
    EXPECT_EQ(group.ranks()[group.rank()], rank);
    return answers.get();
  }
};

TEST_F(Meshes, GroupsFollowTheAxes) {
  NEEDS_RANKS(size == 6);
  const Mesh mesh(context, {{"dp", kRest}, {"tp", 2}});
  EXPECT_EQ(mesh.axes(), (std::vector<Axis>{{"dp", 3}, {"tp", 2}}));
  EXPECT_EQ(mesh.coordinate("dp"), rank / 2);
  EXPECT_EQ(mesh.coordinate("tp"), rank % 2);
  const int tp = rank % 2;
  EXPECT_EQ(roll_call(mesh.group("dp")), (std::vector{tp, tp + 2, tp + 4}));
  EXPECT_EQ(roll_call(mesh.group("tp")), (std::vector{rank - tp, rank - tp + 1}));
  EXPECT_EQ(roll_call(mesh.group({"dp", "tp"})), (std::vector{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(roll_call(mesh.group({"tp", "dp"})), (std::vector{0, 2, 4, 1, 3, 5}));
  EXPECT_EQ(mesh.group({"tp", "dp"}).name(), "tp+dp");
}

TEST_F(Meshes, ARankOrderPlacesTheRanks) {
  NEEDS_RANKS(size == 4);
  const Mesh mesh(context, {{"a", 2}, {"b", 2}}, {.ranks = {2, 0, 3, 1}});
  EXPECT_EQ(roll_call(mesh.group({"a", "b"})), (std::vector{2, 0, 3, 1}));
  EXPECT_EQ(roll_call(mesh.group("a")), (rank >= 2 ? std::vector{2, 3} : std::vector{0, 1}));
  EXPECT_EQ(mesh.coordinate("a"), rank % 2);
}

TEST_F(Meshes, SubMeshesAreSlicesThroughThisRank) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"pp", 2}, {"dp", kRest}, {"tp", 1}});
  const Mesh stage = mesh.submesh({"tp", "dp"});
  std::vector<int> expected(size / 2);
  std::iota(expected.begin(), expected.end(), mesh.coordinate("pp") * size / 2);
  EXPECT_EQ(stage.ranks(), expected);
  EXPECT_EQ(stage.size(), size / 2);
  EXPECT_EQ(stage.coordinate("dp"), mesh.coordinate("dp"));
  EXPECT_EQ(roll_call(stage.submesh({"dp"}).group("dp")), expected);
  // Only one stage asks, so making the group must not need the other.
  if (mesh.coordinate("pp") == 1) {
    EXPECT_EQ(roll_call(stage.group({"tp", "dp"})), expected);
  }
  EXPECT_TRUE(refused({"unknown axis \"pp\""}, [&] { std::ignore = stage.group("pp"); }));
}

TEST_F(Meshes, AMeshCanLeaveRanksOut) {
  NEEDS_RANKS(size >= 3);
  const Mesh mesh(context, {{"dp", kRest}}, {.ranks = {2, 0}});
  ASSERT_EQ(mesh.contains(rank), rank == 0 || rank == 2);
  if (mesh.contains(rank)) {
    EXPECT_EQ(roll_call(mesh.group("dp")), (std::vector{2, 0}));
    return;
  }
  const std::string outside = "rank " + std::to_string(rank) + " is not in the mesh dp=2";
  EXPECT_TRUE(refused({outside, "ranks 0, 2"}, [&] { std::ignore = mesh.group("dp"); }));
  EXPECT_TRUE(refused({outside}, [&] { std::ignore = mesh.coordinate("dp"); }));
}

TEST_F(Meshes, AllRanksCanNameASliceAtACoordinate) {
  NEEDS_RANKS(size == 6);
  const Mesh mesh(context, {{"dp", 3}, {"pp", 2}});
  const Mesh stage = mesh.at("pp", 1);
  EXPECT_EQ(stage.axes(), (std::vector<Axis>{{"dp", 3}}));
  EXPECT_EQ(stage.ranks(), (std::vector{1, 3, 5}));
  if (stage.contains(rank)) {
    EXPECT_EQ(roll_call(stage.group("dp")), stage.ranks());
  }
  EXPECT_TRUE(refused({"no coordinate 2", "0 to 1"}, [&] { std::ignore = mesh.at("pp", 2); }));
  EXPECT_TRUE(refused({"no axis but \"dp\""}, [&] { std::ignore = stage.at("dp", 0); }));
}

TEST_F(Meshes, NeighborsAreContextRanks) {
  NEEDS_RANKS(size == 6);
  const std::vector ranks = {4, 0, 5, 2, 1, 3};
  const Mesh mesh(context, {{"y", 3}, {"x", 2}}, {ranks});
  const int y = mesh.coordinate("y");
  const int x = mesh.coordinate("x");
  EXPECT_EQ(mesh.neighbor("x", 1), x == 0 ? ranks[(2 * y) + 1] : kNobody);
  EXPECT_EQ(mesh.neighbor("x", -1, true), ranks[(2 * y) + 1 - x]);
  for (int steps = -7; steps <= 7; ++steps) {
    const int wrapped = ranks[(2 * ((y + steps + 9) % 3)) + x];
    EXPECT_EQ(mesh.neighbor("y", steps, true), wrapped);
    EXPECT_EQ(mesh.neighbor("y", steps), y + steps >= 0 && y + steps < 3 ? wrapped : kNobody);
    EXPECT_EQ(mesh.submesh("y").neighbor("y", steps, true), wrapped);
  }
}

TEST_F(Meshes, ALoneRankIsItsOwnPeriodicNeighbor) {
  const Mesh mesh(context, {{"x", 1}}, {.ranks = {size - 1}});
  if (!mesh.contains(rank)) {
    EXPECT_TRUE(refused({"is not in the mesh"}, [&] { std::ignore = mesh.neighbor("x", 1); }));
    return;
  }
  for (const int steps : {1, std::numeric_limits<int>::max(), std::numeric_limits<int>::min()}) {
    EXPECT_EQ(mesh.neighbor("x", steps, true), rank);
    EXPECT_EQ(mesh.neighbor("x", steps), kNobody);
  }
  EXPECT_TRUE(refused({"unknown axis \"y\""}, [&] { std::ignore = mesh.neighbor("y", 1); }));
}

TEST_F(Meshes, OneRankCanLookUpAnAxisAlone) {
  const Mesh mesh(context, {{"dp", kRest}});
  if (rank == size - 1) {
    EXPECT_EQ(mesh.group("dp").rank(), rank);
  }
}

TEST_F(Meshes, BadMeshesAreRefusedAndTheContextLivesOn) {
  const std::string have = "the world has " + std::to_string(size);
  EXPECT_TRUE(refused({"dp=7 needs 7 ranks", have}, [&] { Mesh(context, {{"dp", 7}}); }));
  const auto ordered = [&](const std::vector<int>& order) { Mesh(context, {{"dp"}}, {order}); };
  EXPECT_TRUE(refused({"dp=2 needs 2 ranks, but its list of ranks has 1"},
                      [&] { Mesh(context, {{"dp", 2}}, {.ranks = {0}}); }));
  EXPECT_TRUE(refused({"lists rank -1"}, [&] { ordered(std::vector<int>(size, -1)); }));
  if (size > 1) {
    EXPECT_TRUE(refused({"rank 0 twice"}, [&] { ordered(std::vector<int>(size)); }));
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"rank 0 has 'axes dp'", "rank 1 has 'axes tp'"},
                      [&] { Mesh(context, {{rank == 1 ? "tp" : "dp", kRest}}); }));
  }
  EXPECT_EQ(std::ssize(roll_call(Mesh(context, {{"dp", kRest}}).group("dp"))), size);
}

}  // namespace
}  // namespace meshard::test
