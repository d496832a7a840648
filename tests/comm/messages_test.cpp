// send, recv, exchange and barrier.

#include <numeric>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

std::vector<int> counting_from(int first, std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class Messages : public Placed {
 protected:
  int next = (rank + 1) % size;
  int previous = (rank + size - 1) % size;
};

TEST_P(Messages, ArriveInOrderAndLeaveTheOtherRanksOut) {
  NEEDS_RANKS(size > 1);
  const int last = size - 1;
  for (int number = 0; const std::size_t count : {1, 0, 9, 100, 70'001, 3, 5000, 40'000, 40'000}) {
    const std::vector<int> message = counting_from(++number, count);
    const Array values(context, rank == last ? message : std::vector<int>(count));
    if (rank == last) world.send(values, 0);
    if (rank != 0) continue;
    world.recv(values, last);
    EXPECT_EQ(values.get(), message);
  }
  const Array one(context, 1, 1);
  world.all_reduce(one, one);
  EXPECT_EQ(one.get()[0], size);
}

TEST_P(Messages, MatchInIssueOrderWhateverTheirStreams) {
  NEEDS_RANKS(size > 1);
  std::vector<Array<int>> values;
  values.reserve(9);
  for (int number = 0; number < 9; ++number)
    values.emplace_back(context, 3000, rank == 0 ? number : -1);
  const std::array streams = {context.make_stream("a"), context.make_stream("b"), Stream()};
  for (int number = 0; number < 9; ++number) {
    if (rank == 0) world.send(values[number], 1, {streams[number % 3]});
    if (rank == 1) world.recv(values[number], 0, {streams[(number + 1) % 3]});
  }
  streams[0].synchronize();
  streams[1].synchronize();
  for (int number = 0; number < 9 && rank == 1; ++number) {
    EXPECT_EQ(values[number].get(), std::vector(3000, number));
  }
}

// A rank whose peer is late sends at once and then waits in a task, which must not send again.
TEST_P(Messages, ShortExchangesAreSentOnceWhoeverIsLate) {
  for (int number = 0; const std::size_t count : {1, 1, 0, 8, 9, 80, 81, 81, 8192, 8192, 8193, 2}) {
    const Array own(context, counting_from(rank + (++number * size), count));
    const Array<int> got(context, count);
    if (rank == number % size) fall_behind();
    world.exchange(own, next, got, previous);
    EXPECT_EQ(got.get(), counting_from(previous + (number * size), count)) << number;
  }
}

TEST_P(Messages, AShortOneDoesNotOvertakeAnEnqueuedOne) {
  NEEDS_RANKS(size > 1);
  const Stream side = context.make_stream("side");
  for (int turn = 1; turn <= 3; ++turn) {
    const Array first(context, 100'000, rank == 0 ? turn : 0);
    const Array second(context, 1, rank == 0 ? -turn : 0);
    if (rank == 0) world.send(first, 1, {side});
    if (rank == 0) world.send(second, 1);
    if (rank == 1) world.recv(first, 0, {side});
    if (rank == 1) world.recv(second, 0);
    side.synchronize();
    if (rank != 1) continue;
    EXPECT_EQ(first.get(), std::vector(100'000, turn));
    EXPECT_EQ(second.get()[0], -turn);
  }
}

TEST_P(Messages, AnExchangeStopsAtTheEdgeOfAGrid) {
  const Array own(context, counting_from(rank, 50'000));
  const Array halo(context, 50'000, -1);
  world.exchange(own, rank + 1 < size ? next : kNobody, halo, rank > 0 ? previous : kNobody);
  EXPECT_EQ(halo.get(), rank > 0 ? counting_from(previous, 50'000) : std::vector(50'000, -1));
}

TEST_P(Messages, OnStreamsPassEachOtherAndTheGroupsCollectives) {
  NEEDS_HOST("on GPUs, all calls of a rank share one order");
  NEEDS_RANKS(size > 1);
  const std::vector<int> own = counting_from(rank, 100'000);
  std::vector<int> got(own.size());
  const Stream sending = context.make_stream("sending");
  world.send(own, next, {sending});
  world.barrier();
  world.recv(got, previous);
  sending.synchronize();
  EXPECT_EQ(got, counting_from(previous, own.size()));
}

TEST_P(Messages, NoRankPassesABarrierBeforeAllHaveComeToIt) {
  const Stream side = context.make_stream("side");
  for (int late = 0; late < size; ++late) {
    // All ranks of the tests share one clock.
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (rank == late) fall_behind();
    std::int64_t last_arrival = now();
    world.barrier({late % 2 == 0 ? side : Stream()});
    side.synchronize();
    const std::int64_t departure = now();
    MPI_Allreduce(MPI_IN_PLACE, &last_arrival, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
    EXPECT_GE(departure, last_arrival);
  }
}

TEST_P(Messages, OfAnotherCountOrDTypeAreAnErrorAndWriteNothing) {
  NEEDS_HOST("NCCL may write before the hosts have compared the message");
  NEEDS_RANKS(size > 1);
  std::vector<int> integers(8, 1);
  std::vector<float> floats(8);
  const Group other = Mesh(context, {{"dp", kRest}}).group("dp");
  // Only a pair's later messages run straight through.
  if (rank == 0) {
    for (const Group& group : {world, other, world, other}) group.send(integers, 1);
  }
  if (rank == 1) world.recv(integers, 0);
  if (rank == 1) other.recv(integers, 0);
  world.barrier();
  if (rank == 1) {
    EXPECT_TRUE(
        fails(ErrorCode::mismatch,
              {"from its rank 0", "rank 0 calls send of 8 i32", "rank 1 calls recv of 7 i32"},
              [&] { world.recv(View(integers).slice(0, 7), 0); }));
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"recv of 8 f32"}, [&] { other.recv(floats, 0); }));
    EXPECT_EQ(floats, std::vector<float>(8));
  }
}

// The form that docs/migrating.md gives for MPI_Irecv, MPI_Isend and MPI_Waitall.
TEST_P(Messages, AHaloExchangeIsAnExchangeForEachDirection) {
  const Array edge(context, counting_from(rank, 100'000));
  const Array<int> left_ghosts(context, 100'000);
  const Array<int> right_ghosts(context, 100'000);
  const Stream side = context.make_stream("side");
  world.exchange(edge, next, left_ghosts, previous, {.stream = side});
  world.exchange(edge, previous, right_ghosts, next, {.stream = side});
  side.synchronize();
  EXPECT_EQ(left_ghosts.get(), counting_from(previous, 100'000));
  EXPECT_EQ(right_ghosts.get(), counting_from(next, 100'000));
}

RUN_IN_ALL_PLACEMENTS(Messages);

}  // namespace
}  // namespace meshard::test
