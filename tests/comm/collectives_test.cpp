#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

#include "support/array.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

class Collectives : public Placed {
 protected:
  double reduce_one(double value, DType from, DType to, const ReduceOptions& options) {
    const Buffer input = context.allocate(1, from);
    const Buffer output = context.allocate(1, to);
    write(std::vector{value}, input);
    world.all_reduce(input, output, options);
    return read(output)[0];
  }

  double average(double value, DType from, DType to, SumOrder order = SumOrder::automatic) {
    return reduce_one(value, from, to, {.op = Op::avg, .order = order});
  }

  [[nodiscard]] int rank_sum() const { return size * (size - 1) / 2; }
};

constexpr std::array kOrders = {SumOrder::automatic, SumOrder::ordered, SumOrder::native};

TEST_P(Collectives, NothingToMoveIsFine) {
  const Array<float> none(context, 0);
  world.all_gather(none, none);
  world.reduce_scatter(none, none);
  world.all_reduce(none, none);
  world.all_to_all(none, none);
  world.broadcast(none, none, size - 1);
  world.reduce(none, none, 0);
  world.gather(none, none, 0);
  world.scatter(none, none, 0);
  const std::vector<std::size_t> zeros(size);
  world.all_gather_v(none, none, zeros);
  world.reduce_scatter_v(none, none, zeros);
  world.all_to_all_v(none, none, zeros, zeros);
  EXPECT_EQ(average(5, DType::f32, DType::f32), 5);
}

TEST_P(Collectives, AveragesDivideOnceAndLast) {
  for (const SumOrder order : kOrders) {
    EXPECT_EQ(average(60000, DType::f16, DType::f16, order), 60000);
    EXPECT_EQ(average(3, DType::f32, DType::f32, order), 3);
    EXPECT_EQ(average(3, DType::bf16, DType::bf16, order), 3);
    if (size == 2) {
      EXPECT_EQ(average(rank == 0 ? 256 : 1, DType::bf16, DType::f32, order), 128.5);
    }
  }
}

// In bf16, 256 + 1 is 256: a sum that rounded on the way would lose the ones.
TEST_P(Collectives, SixteenBitsAddUpInF32ByDefault) {
  for (int large = 0; large < size; ++large) {
    EXPECT_EQ(reduce_one(rank == large ? 256 : 1, DType::bf16, DType::bf16, {}),
              round_to(DType::bf16, 255 + size));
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
    const Array sums(context, values);
    world.all_reduce(sums, sums, {.order = kOrders[count / 3 % 3]});
    EXPECT_EQ(sums.get(), expected);
  }
  for (const SumOrder order : kOrders) {
    const Array<std::int64_t> value(context, 1, rank == 0 ? -7 : 0);
    world.all_reduce(value, value, {.op = Op::avg, .order = order});
    EXPECT_EQ(value.get()[0], -7 / size);
  }
}

TEST_P(Collectives, UnsignedIntegersCompareUnsigned) {
  for (const SumOrder order : kOrders) {
    const Array<std::uint64_t> value(context, 1, rank == size - 1 ? 0 : UINT64_MAX);
    world.all_reduce(value, value, {.op = Op::min, .order = order});
    EXPECT_EQ(value.get()[0], 0U);
  }
}

TEST_P(Collectives, MinAndMaxPassOnAnyRanksNaN) {
  for (int holder = 0; holder < size; ++holder) {
    const double value = rank == holder ? std::nan("") : rank;
    const SumOrder order = kOrders[holder % 3];
    EXPECT_TRUE(std::isnan(reduce_one(value, DType::f32, DType::f32, {Op::min, {}, order})));
    EXPECT_TRUE(std::isnan(reduce_one(value, DType::bf16, DType::bf16, {Op::max, {}, order})));
  }
}

TEST_P(Collectives, TheSumOfTwoF16IsCorrectlyRoundedOverTheWholeRange) {
  NEEDS_RANKS(size == 2);
  std::mt19937_64 random(test_seed());
  std::array<std::vector<Float16>, 2> terms;
  for (std::vector<Float16>& values : terms) {
    for (int index = 0; index < 20'000; ++index)
      values.push_back({static_cast<std::uint16_t>(random())});
  }
  std::vector<double> expected = read(terms[0]);
  const std::vector<double> second = read(terms[1]);
  for (std::size_t i = 0; i < second.size(); ++i)
    expected[i] = round_to(DType::f16, expected[i] + second[i]);
  const Array sums(context, terms[rank]);
  world.all_reduce(sums, sums);
  EXPECT_TRUE(holds(sums, expected));
}

TEST_P(Collectives, OtherRanksMayLeaveOutTheRootsViewOrPassOne) {
  const int root = size - 1;
  const Array own(context, 3, static_cast<float>(rank));
  const Array<double> all(context, std::size_t{3} * size, -1);
  const Array<BFloat16> sums(context, 3);
  world.gather(own, rank == root || rank == 0 ? View(all) : View(), root);
  EXPECT_EQ(all.get().back(), rank == root ? root : -1);
  world.reduce(own, rank == root ? View(sums) : View(), root);
  EXPECT_TRUE(holds(sums, std::vector<double>(3, rank == root ? rank_sum() : 0)));
  world.scatter(rank == root ? View(all) : View(), sums, root);
  EXPECT_TRUE(holds(sums, std::vector<double>(3, rank)));
  world.broadcast(rank == root || rank == 0 ? View(own) : View(), sums, root);
  EXPECT_TRUE(holds(sums, std::vector<double>(3, root)));
}

TEST_P(Collectives, OneBufferOrSevenGiveTheSameBits) {
  std::mt19937_64 random(rank);
  const Array<float> input(context, 7000);
  const Array<float> whole(context, 7000);
  const Array<float> parts(context, 7000);
  write(random_values(random, DType::f32, 7000), input);
  const ReduceOptions ordered = {.order = SumOrder::ordered};
  world.all_reduce(input, whole, ordered);
  std::size_t begin = 0;
  for (const std::size_t count : {1, 7, 92, 400, 1000, 2500, 3000}) {
    world.all_reduce(input.slice(begin, count), parts.slice(begin, count), ordered);
    begin += count;
  }
  EXPECT_EQ(whole.get(), parts.get());

  const std::vector<float> on_host = input.get();
  std::vector<float> of_host(7000);
  world.all_reduce(on_host, of_host);
  EXPECT_EQ(whole.get(), of_host);
}

TEST_P(Collectives, EnqueuingNeverWaitsForAPeer) {
  // CUDA's queue has an end.
  const std::size_t calls = on_gpu() ? 40 : 300;
  const Array<double> values(context, calls, rank);
  const Stream side = context.make_stream("side");
  // The other ranks start only when rank 0 has enqueued everything.
  if (rank != 0) MPI_Barrier(MPI_COMM_WORLD);
  for (std::size_t call = 0; call < calls; ++call) {
    world.all_reduce(values.slice(call, 1), values.slice(call, 1), {.stream = side});
  }
  if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
  side.synchronize();
  EXPECT_EQ(values.get(), std::vector<double>(calls, rank_sum()));
}

TEST_P(Collectives, CallsMatchInIssueOrderWhateverTheirStreams) {
  std::vector<Array<int>> values;
  values.reserve(12);
  for (int call = 0; call < 12; ++call) values.emplace_back(context, 1500, (100 * call) + rank);
  const std::array streams = {context.make_stream("a"), context.make_stream("b"), Stream()};
  for (int call = 0; call < 12; ++call) {
    world.all_reduce(values[call], values[call],
                     {.stream = streams[(call + rank) % 3], .order = kOrders[call % 2]});
  }
  streams[0].synchronize();
  streams[1].synchronize();
  for (int call = 0; call < 12; ++call) {
    EXPECT_EQ(values[call].get(), std::vector(1500, (100 * call * size) + rank_sum()));
  }
}

TEST_P(Collectives, GroupsOverTheSameRanksWorkSideBySide) {
  const Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  const Array values(context, std::vector{1, 1000});
  const std::array streams = {context.make_stream("first"), context.make_stream("second")};
  const std::array groups = {world, dp};
  // Only on the host has each group an order of its own.
  const int lead = on_gpu() ? 0 : rank % 2;
  for (const int index : {lead, 1 - lead}) {
    const View value = values.slice(index, 1);
    groups[index].all_reduce(value, value, {.stream = streams[(index + rank) % 2]});
  }
  for (const Stream& stream : streams) stream.synchronize();
  EXPECT_EQ(values.get(), (std::vector{size, 1000 * size}));
}

TEST_P(Collectives, EventsChainWorkAcrossStreams) {
  const Array sums(context, 5000, static_cast<float>(rank));
  const Array<double> copies(context, 5000);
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
  EXPECT_EQ(copies.get(), std::vector<double>(5000, rank_sum()));
}

TEST_P(Collectives, EnqueuedWorkFinishesWhileTheCallerIsInMpi) {
  const ContextOptions& options = GetParam().options;
  const bool uses_mpi = context.node_count() > 1 || options.shm_bytes == 0;
  NEEDS_RANKS(size >= 2);
  NEEDS_RANKS(on_gpu() || options.progress != ProgressMode::caller);
  NEEDS_RANKS(on_gpu() || has_thread_multiple() || !uses_mpi);
  const Array values(context, 3000, rank);
  const Stream side = context.make_stream("side");
  world.all_reduce(values, values, {.stream = rank == 0 ? side : Stream()});
  if (rank == 0) MPI_Recv(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  side.synchronize();
  EXPECT_EQ(values.get(), std::vector(3000, rank_sum()));
}

TEST_P(Collectives, WaitingAdvancesTheApplicationsMessages) {
  NEEDS_RANKS(size >= 2);
  // Every other byte, because a contiguous message can be fetched without the sender's help.
  const int count = GetParam().name == "OneNode" ? 16 << 20 : 1 << 20;
  std::vector<char> message(rank < 2 ? 2 * count : 0, rank == 0 ? 'x' : ' ');
  MPI_Datatype strided = MPI_DATATYPE_NULL;
  MPI_Type_vector(count, 1, 2, MPI_CHAR, &strided);
  MPI_Type_commit(&strided);
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 0) MPI_Isend(message.data(), 1, strided, 1, 0, MPI_COMM_WORLD, &request);
  if (rank == 1) {
    MPI_Recv(message.data(), 1, strided, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EXPECT_EQ(std::count(message.begin(), message.end(), 'x'), count);
  }
  EXPECT_EQ(average(4, DType::f32, DType::f32), 4);
  if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&strided);
}

TEST_P(Collectives, ThreadsCanUseDifferentGroups) {
  NEEDS_HOST("on GPUs, all groups share one order");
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
