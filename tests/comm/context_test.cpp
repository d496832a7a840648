#include <algorithm>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

TEST(Context, KnowsWhichRanksShareANode) {
  const int rank = world_rank();
  const int size = world_size();
  const Context whole(MPI_COMM_WORLD);
  EXPECT_EQ(whole.node_count(), 1);
  EXPECT_EQ(whole.local_rank(), rank);
  EXPECT_EQ(whole.local_size(), size);

  const Context halves(MPI_COMM_WORLD, {.pretend_nodes = {7, 3}});
  EXPECT_EQ(halves.node_count(), std::min(size, 2));
  EXPECT_EQ(halves.node_of(size - 1), (size - 1) % 2);
  EXPECT_EQ(halves.local_rank(), rank / 2);
  EXPECT_EQ(halves.local_size(), (size + 1 - (rank % 2)) / 2);
  EXPECT_TRUE(refused({"no rank 99"}, [&] { std::ignore = halves.node_of(99); }));
}

TEST(Context, StandsOnAnyCommunicatorAndOutlivesIt) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() % 2, -world_rank(), &half);
  const Context context(half);
  MPI_Comm_free(&half);
  const int own = world_rank();
  std::vector<int> ranks(context.size());
  context.world().all_gather({&own, 1}, ranks);
  EXPECT_EQ(ranks.back(), own % 2);
  EXPECT_EQ(ranks[context.rank()], own);
  EXPECT_TRUE(refused({"MPI_COMM_NULL"}, [] { Context{MPI_COMM_NULL}; }));
}

TEST(Context, BadSettingsOnOneRankReachAll) {
  const bool last = world_rank() == world_size() - 1;
  EXPECT_TRUE(refused({"chunk size", "3 bytes"},
                      [&] { Context(MPI_COMM_WORLD, {.chunk_bytes = last ? 3U : 4096U}); }));
  if (world_size() > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"CHUNK_BYTES=4096", "CHUNK_BYTES=8192"},
                      [&] { Context(MPI_COMM_WORLD, {.chunk_bytes = last ? 8192U : 4096U}); }));
  }
  if (!has_thread_multiple()) {
    EXPECT_TRUE(refused({"needs MPI_THREAD_MULTIPLE"},
                        [] { Context(MPI_COMM_WORLD, {.progress = ProgressMode::thread}); }));
  }
}

TEST(Context, OnTheHostRefusesWorkForAGpu) {
  const Context context(MPI_COMM_WORLD);
  EXPECT_FALSE(context.gpu());
  float value = 0;
  const View on_a_gpu(&value, 1, DType::f32, Device::cuda);
  const std::string cause = "the context was made without {.device = Device::cuda}";
  EXPECT_TRUE(refused({cause}, [&] { context.world().all_reduce(on_a_gpu, on_a_gpu); }));
  EXPECT_TRUE(
      refused({cause}, [&] { std::ignore = context.make_event({.device = Device::cuda}); }));
  EXPECT_TRUE(refused({cause}, [&] {
    std::ignore = context.world().allocate(1, DType::f32, {.device = Device::cuda});
  }));
  const Buffer pinned = context.allocate_pinned(3, DType::i32);
  EXPECT_EQ(pinned.as<int>().back(), 0);
}

TEST(Context, LetsTheApplicationInterruptAWait) {
  NEEDS_RANKS(world_size() > 1);
  bool must_stop = false;
  const Context context(MPI_COMM_WORLD, {.is_interrupted = [&] { return must_stop; }});
  must_stop = world_rank() == 0;
  if (must_stop) {
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"interrupted"}, [&] { context.world().barrier(); }));
  }
  must_stop = false;
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST(Context, ItsEndHasATimeoutOfItsOwn) {
  NEEDS_RANKS(world_size() > 1);
  Context context(MPI_COMM_WORLD, {.end_timeout = std::chrono::milliseconds(20)});
  if (world_rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout, {"within 0.02 s"}, [&] { context.close(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  context.fail(std::runtime_error("the test is over"));
}

TEST(Context, HandlesThatOutliveItThrow) {
  auto context = std::make_unique<Context>(MPI_COMM_WORLD);
  const Group world = context->world();
  const Stream stream = context->make_stream("late");
  const Buffer buffer = world.allocate(8, DType::f32);
  context.reset();
  std::vector<float> values(3);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"has ended"}, [&] { world.all_reduce(values, values); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"has ended"}, [&] { cast(values, values, {stream}); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"context ended"}, [&] { std::ignore = buffer.view(); }));
}

}  // namespace
}  // namespace meshard::test
