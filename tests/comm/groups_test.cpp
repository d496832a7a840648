// Making groups, and dropping them.

#include "comm/api/context_state.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class Groups : public WithContext {
 protected:
  /// The context ranks that really answer in the group.
  std::vector<int> answers_in(const Group& group) {
    const Array<int> answers(context, group.size(), rank);
    group.all_gather(answers.slice(group.rank(), 1), answers);
    EXPECT_EQ(answers.get(), group.ranks());
    return answers.get();
  }

  std::vector<std::string> live_names() {
    std::vector<std::string> names;
    for (const Group& group : context.groups()) names.push_back(group.name());
    return names;
  }

  /// Pushes all dropped meshes out of the context's cache.
  void make_other_meshes() {
    for (const char* axis : {"p", "q", "r", "s", "t"}) Mesh(context, {{axis, kRest}});
  }

  static std::uint64_t serial_of(const Group& group) {
    return detail::GroupState::of(group).serial();
  }
};

TEST_F(Groups, AreMadeFromAListByTheirMembersAlone) {
  NEEDS_RANKS(size >= 3);
  if (rank == 1) {
    EXPECT_TRUE(
        refused({"rank 1", "does not list it"}, [&] { std::ignore = context.make_group({2, 0}); }));
  }
  if (rank == 0 || rank == 2) {
    const Group pair = context.make_group({2, 0}, {.name = "pair"});
    EXPECT_EQ(pair.name(), "pair");
    EXPECT_EQ(answers_in(pair), (std::vector{2, 0}));
  }
  // These ranks have now made different numbers of groups.
  if (rank <= 2) {
    EXPECT_EQ(answers_in(context.make_group({1, 2, 0})), (std::vector{1, 2, 0}));
  }
}

TEST_F(Groups, BadListsAndOptionsAreRefusedAndTheContextLivesOn) {
  EXPECT_TRUE(refused({"lists rank 99", "ranks run from 0"},
                      [&] { std::ignore = context.make_group({rank, 99}); }));
  EXPECT_TRUE(refused({"twice"}, [&] { std::ignore = context.make_group({rank, rank}); }));
  EXPECT_TRUE(refused({"does not list it"}, [&] { std::ignore = context.make_group({}); }));
  EXPECT_TRUE(refused({"rank 0", "the color is -3", "kNobody"},
                      [&] { std::ignore = world.split(rank == 0 ? -3 : 0); }));
  EXPECT_TRUE(refused({"timeout is -1 seconds"}, [&] {
    std::ignore = world.duplicate({.timeout = std::chrono::seconds(rank == 0 ? -1 : 1)});
  }));
  if (size > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"rank 0 has 'the name a'", "rank 1 has 'the name b'"},
                      [&] { std::ignore = world.duplicate({.name = rank == 1 ? "b" : "a"}); }));
  }
  EXPECT_EQ(answers_in(world.duplicate()), world.ranks());
}

TEST_F(Groups, ListsInDifferentOrdersAreAMismatch) {
  NEEDS_RANKS(size == 2);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"ranks [0, 1]", "ranks [1, 0]"},
                    [&] { std::ignore = context.make_group({rank, 1 - rank}); }));
}

TEST_F(Groups, ASplitOrdersByKeyAndLeavesOutNobody) {
  const Group part = world.split(rank == 1 ? kNobody : rank % 2, rank == 0 ? 0 : -1);
  ASSERT_EQ(static_cast<bool>(part), rank != 1);
  if (!part) return;
  std::vector<int> expected;
  for (int other = 2 + (rank % 2); other < size; other += 2) expected.push_back(other);
  if (rank % 2 == 0) expected.push_back(0);
  EXPECT_EQ(answers_in(part), expected);
  EXPECT_EQ(part.name(), "world/" + std::to_string(rank % 2));
  EXPECT_EQ(answers_in(part.split(0, -part.rank())),
            std::vector(expected.rbegin(), expected.rend()));
}

TEST_F(Groups, ADuplicateNeverMeetsTheCallsOfItsParent) {
  NEEDS_HOST("GPUs keep one order among all groups");
  const std::array groups = {world, world.duplicate()};
  std::array values = {1, 1000};
  std::array<Request, 2> requests;
  for (const int index : {rank % 2, 1 - (rank % 2)}) {
    requests.at(index) =
        groups.at(index).iall_reduce({&values.at(index), 1}, {&values.at(index), 1});
  }
  for (const Request& request : requests) request.wait();
  EXPECT_EQ(values, (std::array{size, 1000 * size}));
}

TEST_F(Groups, GiveAnMpiCommunicatorThatOutlivesThem) {
  std::vector<int> ranks;
  MPI_Comm comm = MPI_COMM_NULL;
  {
    const Group half = world.split(rank % 2, -rank);
    ranks = half.ranks();
    comm = half.make_mpi_comm();
  }
  std::vector<int> answers(ranks.size());
  MPI_Allgather(&rank, 1, MPI_INT, answers.data(), 1, MPI_INT, comm);
  EXPECT_EQ(answers, ranks);
  MPI_Comm_free(&comm);
}

TEST_F(Groups, EndWithTheirLastHandle) {
  Group copy = world.duplicate({.name = "copy"});
  Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  EXPECT_EQ(live_names(), (std::vector<std::string>{"world", "copy", "dp"}));
  // One rank at a time, so that a drop which waited for a peer would hang.
  for (int turn = 0; turn < size; ++turn) {
    if (turn == rank) copy = dp = {};
    MPI_Barrier(MPI_COMM_WORLD);
  }
  EXPECT_EQ(live_names(), std::vector<std::string>{"world"});
}

TEST_F(Groups, EnqueuedWorkOutlivesTheLastHandle) {
  const Array<int> values(context, 100'000, rank + 1);
  const Stream side = context.make_stream("side");
  Group copy = world.duplicate();
  if (rank == 0) fall_behind();
  std::exchange(copy, {}).all_reduce(values, values, {.stream = side});
  side.synchronize();
  EXPECT_EQ(values.get(), std::vector(100'000, size * (size + 1) / 2));
}

TEST_F(Groups, ThatAreFetchedAndDroppedInALoopAreMadeOnce) {
  const auto fetch = [&] {
    return serial_of(Mesh(context, {{"a", 1}, {"b", kRest}}).group({"b", "a"}));
  };
  const std::uint64_t first = fetch();
  for (int turn = 0; turn < 5; ++turn) EXPECT_EQ(fetch(), first);
}

TEST_F(Groups, AKeptHandleAndAnEqualMeshMadeLaterStillNameOneGroup) {
  const auto make = [&] { return Mesh(context, {{"a", 1}, {"b", kRest}}); };
  Group of_both = make().group({"b", "a"});
  Group of_b = make().group("b");
  answers_in(of_both);
  if (rank != 0) of_both = of_b = {};
  make_other_meshes();

  const Mesh again = make();
  // Each of these requests was local before the drop, so one rank can make them alone.
  for (int turn = 1; turn < size; ++turn) {
    if (turn == rank) {
      of_both = again.group({"b", "a"});
      of_b = again.group("b");
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }
  EXPECT_EQ(of_b, again.group("b"));
  EXPECT_EQ(answers_in(of_both), world.ranks());
  EXPECT_EQ(answers_in(of_b), world.ranks());
}

TEST_F(Groups, OfSeveralAxesAreAskedForLocallyTheSecondTimeEvenIfAllRanksDroppedThem) {
  const auto make = [&] { return Mesh(context, {{"c", 1}, {"d", kRest}}); };
  const std::uint64_t first = serial_of(make().group({"d", "c"}));
  make_other_meshes();
  const Mesh again = make();
  EXPECT_TRUE(rank != 0 || serial_of(again.group({"d", "c"})) > first);
  MPI_Barrier(MPI_COMM_WORLD);
  answers_in(again.group({"d", "c"}));
}

TEST_F(Groups, HaveTimeoutsOfTheirOwnWhichChildrenInherit) {
  const Group patient = world.duplicate({.timeout = kNoTimeout});
  EXPECT_EQ(world.timeout(), kTimeout);
  EXPECT_EQ(patient.split(0).timeout(), kNoTimeout);
  Mesh(context, {{"dp", kRest}}).group("dp").set_timeout(std::chrono::seconds(5));
  EXPECT_EQ(Mesh(context, {{"dp", kRest}}).group("dp").timeout(), kTimeout);
  EXPECT_TRUE(refused({"timeout is 0 seconds", "above 0"}, [&] { patient.set_timeout({}); }));
}

TEST_F(Groups, AShortTimeoutEndsAWaitAndNoneLetsItGoOn) {
  NEEDS_RANKS(size == 2);
  const Array one(context, 1, 1);
  const Group group = world.duplicate({.name = "brief", .timeout = std::chrono::seconds(30)});
  group.set_timeout(std::chrono::milliseconds(100));
  group.set_timeout(kNoTimeout);
  if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(300));
  group.all_reduce(one, one);
  EXPECT_EQ(one.get()[0], 2);
  group.set_timeout(std::chrono::milliseconds(100));
  if (rank == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout, {"group \"brief\"", "rank 1", "within 0.1 s"},
                      [&] { group.all_reduce(one, one); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST(TagRanges, ComeRoundAsLateAsTheyCanAndSkipThoseInUse) {
  // The context's own range, and three for groups.
  detail::TagRanges tags((4 * detail::TagRanges::kTagsPerRange) - 1);
  const auto take = [&] {
    const std::uint64_t serial = tags.first_free(0).value_or(0);
    tags.take(serial);
    return serial;
  };
  const std::uint64_t kept = take();
  std::vector<int> first_tags;
  for (int turn = 0; turn < 4; ++turn) {
    const std::uint64_t serial = take();
    first_tags.push_back(tags.first_tag(serial));
    tags.give_back(serial);
  }
  EXPECT_EQ(tags.first_tag(kept), 32);
  EXPECT_EQ(first_tags, (std::vector{48, 16, 48, 16}));
  take();
  take();
  EXPECT_EQ(tags.first_free(0), std::nullopt);
}

TEST(DroppedGroup, StillReportsAMessageThatNoOneReceived) {
  NEEDS_HOST("a GPU's send does not finish without its receive");
  NEEDS_RANKS(world_size() > 1);
  for (const std::vector<int>& nodes : {std::vector{0}, std::vector{0, 1}}) {
    Context context(MPI_COMM_WORLD, {.timeout = kTimeout, .pretend_nodes = nodes});
    const int value = 5;
    if (const Group copy = context.world().duplicate({.name = "gone"}); copy.rank() == 0)
      copy.send({&value, 1}, 1);
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"a message was not received", "group \"gone\""},
                      [&] { context.close(); }));
  }
}

TEST(DroppedGroup, StillReportsACallThatOnlyOneRankMade) {
  NEEDS_HOST("a GPU's broadcast does not finish without the other ranks");
  NEEDS_RANKS(world_size() > 1);
  Context context(MPI_COMM_WORLD, {.timeout = kTimeout});
  int value = 5;
  if (const Group copy = context.world().duplicate({.name = "gone"}); copy.rank() == 0)
    copy.broadcast({&value, 1}, {&value, 1}, 0);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"ranks 0 and 1 made different calls in group \"gone\""},
                    [&] { context.close(); }));
}

}  // namespace
}  // namespace meshard::test
