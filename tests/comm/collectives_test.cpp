#include <algorithm>
#include <climits>
#include <numeric>

#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

class Collectives : public Placed {
 protected:
  double average(double value, DType from, DType to) {
    Guarded input(std::vector{value}, from);
    Guarded output(1, to);
    world.all_reduce(input.view(), output.view(), {.op = Op::avg});
    return read(output.view())[0];
  }

  [[nodiscard]] int rank_sum() const { return size * (size - 1) / 2; }
};

TEST_P(Collectives, NothingToMoveIsFine) {
  std::vector<float> none;
  world.all_gather(none, none);
  world.reduce_scatter(none, none);
  world.all_reduce(none, none);
  EXPECT_EQ(average(5, DType::f32, DType::f32), 5);
}

TEST_P(Collectives, AveragesDivideOnceAndLast) {
  EXPECT_EQ(average(60000, DType::f16, DType::f16), 60000);
  EXPECT_EQ(average(3, DType::f32, DType::f32), 3);
  if (size == 2) {
    EXPECT_EQ(average(rank == 0 ? 256 : 1, DType::bf16, DType::f32), 128.5);
  }
}

TEST_P(Collectives, IntegersWrapAtEveryCount) {
  for (int count = 1; count <= 100; count += 3) {
    std::vector<int> values(count);
    std::vector<int> expected(count);
    for (int i = 0; i < count; ++i) {
      values[i] = INT_MAX - i;
      expected[i] = static_cast<int>(static_cast<unsigned>(values[i]) * size);
    }
    world.all_reduce(values, values);
    EXPECT_EQ(values, expected);
  }
  std::int64_t value = rank == 0 ? -7 : 0;
  world.all_reduce({&value, 1}, {&value, 1}, {.op = Op::avg});
  EXPECT_EQ(value, -7 / size);
}

TEST_P(Collectives, OneBufferOrSevenGiveTheSameBits) {
  std::mt19937_64 random(rank);
  Guarded input(random_values(random, DType::f32, 7000), DType::f32);
  std::vector<float> whole(7000);
  std::vector<float> parts(7000);
  world.all_reduce(input.view(), whole);
  std::size_t begin = 0;
  for (const std::size_t count : {1, 7, 92, 400, 1000, 2500, 3000}) {
    world.all_reduce(input.view().slice(begin, count), View(parts).slice(begin, count));
    begin += count;
  }
  EXPECT_EQ(whole, parts);
}

TEST_P(Collectives, EnqueuingNeverWaitsForAPeer) {
  std::vector<double> values(300, rank);
  const Stream side = context.make_stream("side");
  // The other ranks start only when rank 0 has enqueued everything.
  if (rank != 0) MPI_Barrier(MPI_COMM_WORLD);
  for (double& value : values) world.all_reduce({&value, 1}, {&value, 1}, {.stream = side});
  if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
  side.synchronize();
  EXPECT_EQ(values, std::vector<double>(300, rank_sum()));
}

TEST_P(Collectives, CallsMatchInIssueOrderWhateverTheirStreams) {
  std::vector<std::vector<int>> values;
  values.reserve(12);
  const std::array streams = {context.make_stream("a"), context.make_stream("b"), Stream()};
  for (int call = 0; call < 12; ++call) {
    values.emplace_back(1500, (100 * call) + rank);
    world.all_reduce(values.back(), values.back(), {.stream = streams[(call + rank) % 3]});
  }
  streams[0].synchronize();
  streams[1].synchronize();
  for (int call = 0; call < 12; ++call) {
    EXPECT_EQ(values[call], std::vector(1500, (100 * call * size) + rank_sum()));
  }
}

TEST_P(Collectives, GroupsOverTheSameRanksHaveTheirOwnOrder) {
  const Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  std::array values = {1, 1000};
  const Stream first = context.make_stream("first");
  const Stream second = context.make_stream("second");
  const std::array groups = {world, dp};
  const int lead = rank % 2;
  groups[lead].all_reduce({&values[lead], 1}, {&values[lead], 1}, {.stream = first});
  groups[1 - lead].all_reduce({&values[1 - lead], 1}, {&values[1 - lead], 1}, {.stream = second});
  first.synchronize();
  second.synchronize();
  EXPECT_EQ(values, (std::array{size, 1000 * size}));
}

TEST_P(Collectives, EventsChainWorkAcrossStreams) {
  std::vector<float> sums(5000, static_cast<float>(rank));
  std::vector<double> copies(sums.size());
  const Stream reducing = context.make_stream("reducing");
  const Stream casting = context.make_stream("casting");
  const Event reduced = context.make_event();
  if (rank == size - 1) fall_behind();
  world.all_reduce(sums, sums, {.stream = reducing});
  reducing.record(reduced);
  casting.wait(reduced);
  cast(sums, copies, {.stream = casting});
  casting.synchronize();
  EXPECT_TRUE(reduced.reached());
  EXPECT_EQ(copies, std::vector<double>(sums.size(), rank_sum()));
}

TEST_P(Collectives, EnqueuedWorkFinishesWhileTheCallerIsInMpi) {
  const ContextOptions& options = GetParam().options;
  const bool uses_mpi = context.node_count() > 1 || options.shm_bytes == 0;
  NEEDS_RANKS(size >= 2 && options.progress != ProgressMode::caller);
  NEEDS_RANKS(has_thread_multiple() || !uses_mpi);
  std::vector<int> values(3000, rank);
  const Stream side = context.make_stream("side");
  world.all_reduce(values, values, {.stream = rank == 0 ? side : Stream()});
  if (rank == 0) MPI_Recv(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  side.synchronize();
  EXPECT_EQ(values, std::vector(3000, rank_sum()));
}

TEST_P(Collectives, WaitingAdvancesTheApplicationsMessages) {
  NEEDS_RANKS(size >= 2);
  // Every other byte, because a contiguous message can be fetched without the sender's help.
  constexpr int kCount = 1 << 20;
  std::vector<char> message(rank < 2 ? 2 * kCount : 0, rank == 0 ? 'x' : ' ');
  MPI_Datatype strided = MPI_DATATYPE_NULL;
  MPI_Type_vector(kCount, 1, 2, MPI_CHAR, &strided);
  MPI_Type_commit(&strided);
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 0) MPI_Isend(message.data(), 1, strided, 1, 0, MPI_COMM_WORLD, &request);
  if (rank == 1) {
    MPI_Recv(message.data(), 1, strided, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EXPECT_EQ(std::count(message.begin(), message.end(), 'x'), kCount);
  }
  EXPECT_EQ(average(4, DType::f32, DType::f32), 4);
  if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&strided);
}

TEST_P(Collectives, ThreadsCanUseDifferentGroups) {
  NEEDS_RANKS(has_thread_multiple());
  const Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  const auto count_up = [this](const Group& group, int base) {
    for (int call = 0; call < 20; ++call) {
      std::vector<int> values(700, base + call);
      group.all_reduce(values, values);
      EXPECT_EQ(values, std::vector(700, (base + call) * size));
    }
  };
  const std::jthread other(count_up, dp, 1000);
  count_up(world, 0);
}

RUN_IN_ALL_PLACEMENTS(Collectives);

}  // namespace
}  // namespace meshard::test
