#include <algorithm>

#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class Buffers : public WithContext {
 protected:
  /// Whether all ranks would read this view in place.
  bool is_read_in_place(ConstView view) {
    const detail::Members& members = detail::Access::state(world).members();
    const detail::SharedHeap& heap = *detail::Access::state(context).groups().factory().host().heap;
    return static_cast<bool>(heap.arenas().locate(view, members.local_ranks));
  }
};

TEST_F(Buffers, AreZeroedAlignedAndOfAnyCount) {
  for (int round = 0; round < 3; ++round) {
    const Buffer buffer = world.allocate(1000 * static_cast<std::size_t>(rank), DType::i32);
    const std::span<int> values = buffer.as<int>();
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(values.data()) % 4096, 0U);
    EXPECT_EQ(std::count(values.begin(), values.end(), 0), 1000 * rank);
    std::fill(values.begin(), values.end(), 7);
  }
}

TEST_F(Buffers, LieWherePeersReadThemInPlace) {
  NEEDS_RANKS(size > 1);
  const Buffer buffer = world.allocate(5000, DType::f32);
  const std::vector<float> plain(5000);
  EXPECT_TRUE(is_read_in_place(buffer));
  EXPECT_TRUE(is_read_in_place(buffer.view().slice(1234, 100)));
  EXPECT_FALSE(is_read_in_place(plain));
}

TEST_F(Buffers, MixWithVectorsAndDieInAnyOrder) {
  std::array buffers = {world.allocate(5000, DType::f32), world.allocate(300'000, DType::f32)};
  std::vector<float> plain(5000);
  const View view = rank % 2 == 0 ? buffers[0].view() : View(plain);
  for (std::size_t i = 0; i < 5000; ++i) view.as<float>()[i] = static_cast<float>(i);
  world.all_reduce(view, view);
  EXPECT_EQ(view.as<float>()[4999], 4999 * size);

  // Now some ranks have a cached buffer of this size, and others have not.
  buffers[rank % 2] = Buffer();
  const Buffer again = world.allocate(300'000, DType::f32);
  again.as<float>().back() = 2;
  world.all_reduce(again, again);
  EXPECT_EQ(again.as<float>().back(), 2 * size);
}

TEST_F(Buffers, CanBeReadByAPeerThatIsStillAllocating) {
  const Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  const Stream side = context.make_stream("side");
  std::vector<Buffer> buffers;
  for (int round = 1; round <= 12; ++round) {
    std::vector<int> plain(1000 * static_cast<std::size_t>(size), round);
    std::vector<int> sums(1000);
    if (rank != 0) dp.reduce_scatter(plain, sums, {.stream = side});
    // From time to time a buffer needs a new arena, which the peers have not mapped yet.
    buffers.push_back(world.allocate(rank == 0 ? 200'000 : 0, DType::i32));
    if (rank == 0) {
      const View input = buffers.back().view().slice(0, plain.size());
      cast(plain, input);
      dp.reduce_scatter(input, sums);
    }
    side.synchronize();
    EXPECT_EQ(sums, std::vector(1000, round * size));
  }
}

TEST_F(Buffers, ASecondThreadMayNotAllocateMeanwhile) {
  const detail::SetupLock turn = detail::Access::state(context).rank().lock_setup();
  const std::jthread second([&] {
    EXPECT_TRUE(fails(ErrorCode::misuse, {"two threads"},
                      [&] { std::ignore = world.allocate(1, DType::f32); }));
  });
}

TEST_F(Buffers, AnAbsurdCountIsAnError) {
  const auto count = static_cast<std::size_t>(rank == size - 1 ? -5 : 5);
  EXPECT_TRUE(refused({"rank " + std::to_string(size - 1), "negative"},
                      [&] { std::ignore = world.allocate(count, DType::f32); }));
  EXPECT_TRUE(fails(ErrorCode::out_of_memory, {"cannot allocate 4.0 PiB"}, [&] {
    std::ignore = world.allocate(std::size_t{rank == 0 ? 1U : 0U} << 50, DType::f32);
  }));
}

TEST(NetworkMemory, IsSharedByAllGroups) {
  NEEDS_RANKS(world_size() > 1);
  const Context context(MPI_COMM_WORLD, {.timeout = kTimeout, .pretend_nodes = {0, 1}});
  const detail::ScratchPool& scratch =
      *detail::Access::state(context).groups().factory().host().scratch;
  const std::size_t for_one = scratch.bytes();
  std::vector<float> values(100'000);
  for (const char* axis : {"a", "b", "c"})
    Mesh(context, {{axis, kRest}}).group(axis).all_reduce(values, values);
  EXPECT_GT(for_one, 0U);
  EXPECT_EQ(scratch.bytes(), for_one);
}

class ScarceMemory : public WithContext {
 protected:
  ScarceMemory()
      : WithContext({.timeout = kTimeout,
                     .log = LogLevel::warn,
                     .shm_bytes = world_rank() == 1 ? std::size_t{2'000'000} : SIZE_MAX}) {}
};

TEST_F(ScarceMemory, AllRanksTakeTheSlowerPathAndOneSaysSoOnce) {
  NEEDS_RANKS(size > 1);
  testing::internal::CaptureStderr();
  const Buffer input = world.allocate(600'000, DType::i32);
  const Buffer output = world.allocate(600'000, DType::i32);
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), rank == 0 ? 1 : 0);
  if (rank == 0) {
    EXPECT_TRUE(mentions(log, {"slower path", "rank 1: MESHARD_SHM_BYTES"}));
  }
  input.as<int>().back() = 3;
  world.all_reduce(input, output);
  EXPECT_EQ(output.as<int>().back(), 3 * size);
}

}  // namespace
}  // namespace meshard::test
