// What would otherwise grow or race without a sign.

#include <cfenv>
#include <future>
#include <limits>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class BetweenNodes : public WithContext {
 protected:
  BetweenNodes() : WithContext({.timeout = kTimeout, .pretend_nodes = {0, 1}}) {}

  /// How many of so many sends finish while their receiver waits in another call.
  int lead_of(int messages, std::size_t bytes) {
    std::vector<std::uint8_t> data(bytes);
    const Stream side = context.make_stream("side");
    std::vector<Event> sent;
    int lead = 0;
    if (rank == 0) {
      for (int index = 0; index < messages; ++index) {
        world.send(data, 1, {.stream = side});
        side.record(sent.emplace_back(context.make_event()));
      }
      // More polls could only raise a lead that is not bounded.
      for (int idle = 0; idle < 2000 && lead < messages; ++idle) {
        if (!sent[lead].reached()) continue;
        ++lead;
        idle = 0;
      }
    }
    world.all_reduce({&lead, 1}, {&lead, 1});
    for (int index = 0; rank == 1 && index < messages; ++index) world.recv(data, 0);
    side.synchronize();
    return lead;
  }
};

TEST_F(BetweenNodes, ASendersLeadIsBoundedInMessagesAndInBytes) {
  NEEDS_RANKS(size == 2);
  EXPECT_LE(lead_of(3000, 8), 1024);
  EXPECT_LE(lead_of(100, 1 << 20), 32);
}

TEST_F(BetweenNodes, RanksThatSendBeforeTheyReceiveDoNotMeetTheBound) {
  NEEDS_RANKS(size == 2);
  for (int index = 0; index < 3000; ++index) {
    int value = index + rank;
    world.send({&value, 1}, 1 - rank);
    world.recv({&value, 1}, 1 - rank);
    ASSERT_EQ(value, index + 1 - rank);
  }
}

TEST_F(BetweenNodes, TheSendersOfALargeGatherTakeTurns) {
  NEEDS_RANKS(size > 2 && size <= 16);
  const std::size_t count = (std::size_t{9} << 20) / size;
  const std::vector input(count, rank + 1);
  std::vector<int> output(rank == 1 ? count * size : 0);
  world.gather(input, output, 1);
  for (std::size_t index = 0; index < output.size(); index += 1009)
    ASSERT_EQ(output[index], static_cast<int>(index / count) + 1);
}

using OnOneNode = WithContext;

// A sender's peers share its staging cells. Those that do not receive yet hold all of them here.
TEST_F(OnOneNode, AMessageArrivesWhileOtherPeersLeaveTheirsUntaken) {
  NEEDS_RANKS(size >= 16);
  constexpr int kMessages = 4;
  std::vector<int> values(1000, rank);
  if (rank == 0) {
    std::vector<Stream> streams;
    for (int peer = 1; peer < size; ++peer) {
      streams.push_back(context.make_stream("side"));
      for (int message = 0; message < kMessages; ++message)
        world.send(values, peer, {.stream = streams.back()});
    }
    for (const Stream& stream : streams) stream.synchronize();
    return;
  }
  int go = 0;
  if (rank + 1 < size) world.recv({&go, 1}, rank + 1);
  for (int message = 0; message < kMessages; ++message) {
    std::ranges::fill(values, rank);
    world.recv(values, 0);
    EXPECT_EQ(values, std::vector<int>(1000));
  }
  if (rank > 1) world.send({&go, 1}, rank - 1);
}

using TwoThreads = WithContext;

TEST_F(TwoThreads, InOneGroupBothGetAnErrorAndSoDoTheirPeers) {
  NEEDS_RANKS(size == 2 && has_thread_multiple());
  const auto reduce = [&](const Group& group) {
    int value = 1;
    group.all_reduce({&value, 1}, {&value, 1});
  };
  const Group first = Mesh(context, {{"dp", kRest}}).group("dp");
  const Group second = Mesh(context, {{"dp", kRest}}).group("dp");
  if (rank == 1) {
    // Rank 0's first thread cannot leave its call before its second has come.
    MPI_Barrier(MPI_COMM_WORLD);
    reduce(first);
    EXPECT_TRUE(fails(ErrorCode::peer_failed, {"two threads"}, [&] { reduce(first); }));
    return;
  }
  const auto is_refused = [&](const Group& group) {
    return fails(ErrorCode::misuse, {"two threads made calls on group \"dp\"", "Group::duplicate"},
                 [&] { reduce(group); });
  };
  auto other = std::async(std::launch::async, is_refused, first);
  while (first.counters().calls == 0) fall_behind();
  EXPECT_TRUE(is_refused(second));
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_TRUE(other.get());
  EXPECT_TRUE(is_refused(first));
}

TEST_F(TwoThreads, OnDuplicatesOrOnMeshesOfOtherAxisNamesDoNotMeet) {
  NEEDS_RANKS(has_thread_multiple());
  const auto count_wrong = [&](const Group& group, int term) {
    int wrong = 0;
    for (int index = 0; index < 300; ++index) {
      int value = term + index;
      group.all_reduce({&value, 1}, {&value, 1});
      wrong += value != (term + index) * size ? 1 : 0;
    }
    return wrong;
  };
  const Group first = Mesh(context, {{"first", kRest}}).group("first");
  const Group second = Mesh(context, {{"second", kRest}}).group("second");
  std::vector<std::future<int>> others;
  // Each thread drops the last handle of its duplicate, while this one makes the next.
  for (const int term : {1000, 2000}) {
    others.push_back(std::async(std::launch::async, [&, term, own = first.duplicate()]() mutable {
      return count_wrong(std::exchange(own, {}), term);
    }));
  }
  others.push_back(std::async(std::launch::async, count_wrong, first, 3000));
  EXPECT_EQ(count_wrong(second, 0), 0);
  for (std::future<int>& other : others) EXPECT_EQ(other.get(), 0);
}

using Traps = WithContext;

TEST_F(Traps, AreOffInsideASumAndOnAfterIt) {
  NEEDS_RANKS(size > 1);
  std::vector values(100, std::numeric_limits<float>::max());
  if (feenableexcept(FE_OVERFLOW) == -1) GTEST_SKIP() << "this processor has no traps";
  world.all_reduce(values, values);
  EXPECT_EQ(fedisableexcept(FE_OVERFLOW), FE_OVERFLOW);
  EXPECT_EQ(values, std::vector(100, std::numeric_limits<float>::infinity()));
}

}  // namespace
}  // namespace meshard::test
