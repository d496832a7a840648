#include "capi/helpers.hpp"

namespace meshard::test {
namespace {

using CCalls = WithCContext;

TEST_F(CCalls, DescribeTheContextAndItsMeshes) {
  EXPECT_EQ(meshard_context_rank(context), rank);
  EXPECT_EQ(meshard_context_size(context), size);
  EXPECT_EQ(meshard_context_node_count(context), 1);
  EXPECT_EQ(meshard_context_local_rank(context), rank);
  EXPECT_EQ(meshard_context_local_size(context), size);
  EXPECT_EQ(meshard_context_gpu(context) >= 0, on_gpu());
  EXPECT_EQ(meshard_context_world(context), world);

  NEEDS_RANKS(size % 2 == 0);
  const std::array<meshard_axis, 2> axes = {{{"dp", MESHARD_REST}, {"tp", 2}}};
  std::vector<int> backwards(size);
  for (int place = 0; place < size; ++place) backwards[place] = size - 1 - place;
  meshard_mesh_options options = MESHARD_MESH_OPTIONS_INIT;
  options.ranks = backwards.data();
  options.rank_count = size;
  meshard_mesh* grid = nullptr;
  meshard_mesh* part = nullptr;
  const meshard_group* both = nullptr;
  int number = 0;
  EXPECT_OK(meshard_mesh_create(context, axes.data(), 2, &options, &grid));
  EXPECT_OK(meshard_mesh_coordinate(kept(grid, meshard_mesh_destroy), "tp", &number));
  EXPECT_EQ(number, 1 - (rank % 2));
  EXPECT_OK(meshard_mesh_group(grid, "dp, tp", &both));
  EXPECT_EQ(meshard_group_rank(both), backwards[rank]);
  EXPECT_EQ(meshard_group_size(both), size);
  EXPECT_OK(meshard_mesh_submesh(grid, "dp", &part));
  EXPECT_OK(meshard_mesh_size(kept(part, meshard_mesh_destroy), nullptr, &number));
  EXPECT_EQ(number, size / 2);
  EXPECT_OK(meshard_mesh_at(grid, "tp", 0, &part));
  EXPECT_EQ(meshard_mesh_contains(kept(part, meshard_mesh_destroy), rank), rank % 2);
}

TEST_F(CCalls, Reduce) {
  const meshard_view input = put(sequence(size, rank));
  const meshard_view output = zeros(size);
  EXPECT_OK(meshard_all_reduce(world, input, output, MESHARD_MAX, nullptr));
  EXPECT_EQ(floats_in(output), sequence(size, size - 1));
  EXPECT_OK(meshard_reduce(world, input, output, MESHARD_MIN, size - 1, nullptr));
  EXPECT_EQ(floats_in(output), sequence(size, rank == size - 1 ? 0 : size - 1));

  const meshard_view own = put({100});
  meshard_call_options adding = MESHARD_CALL_OPTIONS_INIT;
  adding.accumulate = 1;
  EXPECT_OK(meshard_reduce_scatter(world, input, own, MESHARD_SUM, &adding));
  EXPECT_EQ(floats_in(own), repeated(1, 100 + (size * rank) + (size * (size - 1) / 2)));
  std::vector<std::size_t> counts(size);
  counts[0] = size;
  const meshard_view first = zeros(counts[rank]);
  EXPECT_OK(meshard_reduce_scatter_v(world, input, first, counts.data(), MESHARD_MIN, nullptr));
  EXPECT_EQ(floats_in(first), sequence(counts[rank]));
  EXPECT_TRUE(is_refusal(meshard_all_reduce(world, input, output, MESHARD_SUM, &adding),
                         {"meshard_all_reduce: only a reduce_scatter can accumulate"}));
}

TEST_F(CCalls, Move) {
  const meshard_view own = put(sequence(1, rank));
  const std::vector<std::size_t> ones(size, 1);
  meshard_view all = zeros(size);
  EXPECT_OK(meshard_all_gather(world, own, all, nullptr));
  EXPECT_EQ(floats_in(all), sequence(size));
  EXPECT_OK(meshard_all_gather_v(world, own, all = zeros(size), ones.data(), nullptr));
  EXPECT_EQ(floats_in(all), sequence(size));
  EXPECT_OK(meshard_gather(world, own, all = zeros(size), size - 1, nullptr));
  EXPECT_EQ(floats_in(all), sequence(size, 0, rank == size - 1 ? 1 : 0));

  const meshard_view one = zeros(1);
  EXPECT_OK(meshard_scatter(world, all, one, size - 1, nullptr));
  EXPECT_EQ(floats_in(one), sequence(1, rank));
  EXPECT_OK(meshard_broadcast(world, own, one, size - 1, nullptr));
  EXPECT_EQ(floats_in(one), sequence(1, size - 1));

  const meshard_view row = put(sequence(size, 10 * rank));
  EXPECT_OK(meshard_all_to_all(world, row, all, nullptr));
  EXPECT_EQ(floats_in(all), sequence(size, rank, 10));
  const std::vector<std::size_t> sent(size, rank == 0 ? 1 : 0);
  std::vector<std::size_t> received(size);
  received[0] = 1;
  const meshard_view from_first = rank == 0 ? row : meshard_view{nullptr, 0, row.dtype, row.device};
  EXPECT_OK(meshard_all_to_all_v(world, from_first, one, sent.data(), received.data(), nullptr));
  EXPECT_EQ(floats_in(one), sequence(1, rank));
  EXPECT_OK(meshard_barrier(world, nullptr));

  NEEDS_RANKS(size > 1);
  const int left = (rank + size - 1) % size;
  EXPECT_OK(meshard_exchange(world, own, (rank + 1) % size, one, left, nullptr));
  EXPECT_EQ(floats_in(one), sequence(1, left));
  EXPECT_OK(meshard_send(world, own, rank == 1 ? 0 : MESHARD_NOBODY, nullptr));
  EXPECT_OK(meshard_recv(world, one, rank == 0 ? 1 : MESHARD_NOBODY, nullptr));
  EXPECT_EQ(floats_in(one), sequence(1, rank == 0 ? 1 : left));
}

TEST_F(CCalls, RunOnStreamsAndCastOnTheWay) {
  meshard_buffer* buffer = nullptr;
  meshard_view narrow = meshard_no_view();
  EXPECT_OK(meshard_group_allocate(world, size, MESHARD_BF16, nullptr, &buffer));
  EXPECT_OK(meshard_buffer_view(kept(buffer, meshard_buffer_destroy), &narrow));
  const meshard_view own = put(sequence(1, rank));
  const meshard_view mean = zeros(size);
  std::array<meshard_stream*, 2> streams{};
  meshard_event* gathered = nullptr;
  for (meshard_stream*& stream : streams) {
    EXPECT_OK(meshard_stream_create(context, "side", nullptr, &stream));
    kept(stream, meshard_stream_destroy);
  }
  EXPECT_OK(meshard_event_create(context, nullptr, &gathered));

  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  options.stream = streams[0];
  EXPECT_OK(meshard_all_gather(world, own, narrow, &options));
  EXPECT_OK(meshard_stream_record(streams[0], kept(gathered, meshard_event_destroy)));
  EXPECT_OK(meshard_stream_wait(streams[1], gathered));
  options.stream = streams[1];
  EXPECT_OK(meshard_all_reduce(world, narrow, mean, MESHARD_AVG, &options));
  EXPECT_OK(meshard_stream_synchronize(streams[1]));
  EXPECT_EQ(floats_in(mean), sequence(size));
  int reached = 0;
  EXPECT_OK(meshard_event_synchronize(gathered));
  EXPECT_OK(meshard_event_reached(gathered, &reached));
  EXPECT_EQ(reached, 1);

  if (!on_gpu()) return;
  void* native = nullptr;
  void* again = nullptr;
  meshard_stream* wrapped = nullptr;
  EXPECT_OK(meshard_stream_native_cuda(streams[0], &native));
  EXPECT_OK(meshard_stream_wrap_cuda(context, native, "wrapped", &wrapped));
  EXPECT_OK(meshard_stream_native_cuda(wrapped, &again));
  EXPECT_EQ(again, native);
  meshard_stream_destroy(wrapped);
}

TEST_F(CCalls, CaptureAndLaunchAGraph) {
  if (!on_gpu()) GTEST_SKIP() << "graphs hold a GPU's work";
  struct Work {
    const meshard_group* group;
    meshard_view values;
    meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
    int result = 7;
  } work{world, zeros(size)};
  meshard_stream* stream = nullptr;
  EXPECT_OK(meshard_stream_create(context, "s", nullptr, &stream));
  work.options.stream = kept(stream, meshard_stream_destroy);
  EXPECT_OK(meshard_all_gather(world, put(sequence(1, rank)), work.values, nullptr));
  const meshard_capture_function sum = [](void* user) {
    const Work& each = *static_cast<Work*>(user);
    EXPECT_OK(meshard_all_reduce(each.group, each.values, each.values, MESHARD_SUM, &each.options));
    return each.result;
  };
  meshard_graph* graph = nullptr;
  EXPECT_EQ(meshard_graph_capture(context, stream, "g", sum, &work, &graph),
            MESHARD_ERROR_CANCELLED);
  EXPECT_TRUE(mentions(meshard_last_error(), {"the function to capture returned 7"}));
  const meshard_capture_function wait = [](void* user) -> int {
    return meshard_stream_synchronize(static_cast<meshard_stream*>(user));
  };
  EXPECT_EQ(meshard_graph_capture(context, stream, "g", wait, stream, &graph),
            MESHARD_ERROR_CANCELLED);
  EXPECT_TRUE(
      mentions(meshard_last_error(), {"after this error: Stream::synchronize came inside"}));
  work.result = 0;
  EXPECT_OK(meshard_graph_capture(context, stream, "g", sum, &work, &graph));
  for (int launch = 0; launch < 2; ++launch) EXPECT_OK(meshard_graph_launch(graph));
  meshard_graph_destroy(graph);
  EXPECT_OK(meshard_stream_synchronize(stream));
  EXPECT_EQ(floats_in(work.values).back(), (size - 1) * size * size);
}

TEST_F(CCalls, SayWhatIsWrongWithAnArgument) {
  const meshard_view one = zeros(1);
  meshard_view odd = one;
  odd.dtype = 300;
  meshard_buffer* buffer = nullptr;
  EXPECT_TRUE(is_refusal(meshard_barrier(nullptr, nullptr), {"meshard_barrier: `group` is NULL"}));
  EXPECT_EQ(meshard_group_size(nullptr), -1);
  EXPECT_TRUE(mentions(meshard_last_error(), {"meshard_group_size: `group` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_all_reduce(world, odd, odd, MESHARD_SUM, nullptr), {"dtype"}));
  EXPECT_TRUE(is_refusal(meshard_all_reduce(world, one, one, 256, nullptr), {"unknown"}));
  EXPECT_TRUE(is_refusal(meshard_all_gather_v(world, one, one, nullptr, nullptr), {"counts"}));
  EXPECT_TRUE(is_refusal(meshard_context_allocate(context, 1, 0, &buffer), {"dtype is unknown"}));
  EXPECT_TRUE(
      is_refusal(meshard_group_allocate(world, 1, 99, nullptr, &buffer), {"dtype is unknown"}));
  EXPECT_TRUE(is_refusal(meshard_context_allocate_pinned(context, 1, MESHARD_F32, nullptr),
                         {"`buffer` is NULL"}));
  EXPECT_EQ(buffer, nullptr);
  EXPECT_TRUE(is_refusal(MESHARD_HERE(meshard_broadcast(world, one, one, -1, nullptr)),
                         {"at collectives_test.cpp:"}));
  EXPECT_OK(meshard_barrier(world, nullptr));
  EXPECT_STREQ(meshard_status_name(MESHARD_ERROR_PEER_FAILED), "peer_failed");
  EXPECT_STREQ(meshard_status_name(-5), "an unknown error");
  EXPECT_EQ(meshard_dtype_size(MESHARD_C128), 16U);
  EXPECT_EQ(meshard_dtype_size(0), 0U);
}

TEST_F(CCalls, TakeTheShorterOptionsOfAnEarlierVersion) {
  const meshard_view one = put({1});
  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  options.accumulate = 1;
  options.struct_size = offsetof(meshard_call_options, order);
  EXPECT_OK(meshard_all_reduce(world, one, one, MESHARD_SUM, &options));
  EXPECT_EQ(floats_in(one), repeated(1, size));
  for (const std::size_t stamp : {std::size_t{0}, sizeof options + 8}) {
    options.struct_size = stamp;
    EXPECT_TRUE(is_refusal(meshard_barrier(world, &options), {"start from their _INIT"}));
  }
}

TEST(CContext, ReportsAMismatchAtTheLatestWhenItCloses) {
  NEEDS_RANKS(world_size() > 1);
  meshard_context* context = nullptr;
  ASSERT_EQ(meshard_context_start(nullptr, nullptr, nullptr, &context), MESHARD_OK);
  const Floats values(world_rank() == 0 ? 2 : 3);
  const meshard_status status = meshard_all_reduce(meshard_context_world(context), on_host(values),
                                                   on_host(values), MESHARD_SUM, nullptr);
  EXPECT_TRUE(gives(status, MESHARD_ERROR_MISMATCH, {"of 2 f32", "of 3 f32"}));
  EXPECT_TRUE(gives(meshard_context_close(context), MESHARD_ERROR_MISMATCH, {"of 2 f32"}));
  meshard_context_destroy(context);
}

}  // namespace
}  // namespace meshard::test
