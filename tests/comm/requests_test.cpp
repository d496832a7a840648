// The non-blocking calls.

#include <atomic>
#include <future>
#include <numeric>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

class Requests : public WithContext {
 protected:
  /// 100 r, 100 r + 1, ... on rank r.
  [[nodiscard]] static std::vector<int> ramp_of(int owner, std::size_t count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), 100 * owner);
    return values;
  }

  int left = (rank + size - 1) % size;
  int right = (rank + 1) % size;
};

TEST_F(Requests, OfEveryCallGiveWhatItsBlockingFormGives) {
  const std::size_t all = std::size_t{2} * size;
  const Array<int> whole(context, ramp_of(rank, all));
  const View part = whole.slice(0, 2);
  const std::vector<std::size_t> counts(size, 2);
  const int root = size - 1;
  struct Case {
    std::size_t count;
    std::function<void(View)> blocking;
    std::function<Request(View)> start;
  };
#define BOTH_FORMS(count, call, ...)                         \
  Case {                                                     \
    count, [&](View out) { world.call(__VA_ARGS__); },       \
        [&](View out) { return world.i##call(__VA_ARGS__); } \
  }
  const std::vector cases = {BOTH_FORMS(all, all_reduce, whole, out, {.op = Op::max}),
                             BOTH_FORMS(all, reduce, whole, out, root),
                             BOTH_FORMS(2, reduce_scatter, whole, out, {.accumulate = true}),
                             BOTH_FORMS(2, reduce_scatter_v, whole, out, counts),
                             BOTH_FORMS(all, all_gather, part, out),
                             BOTH_FORMS(all, all_gather_v, part, out, counts),
                             BOTH_FORMS(all, gather, part, out, root),
                             BOTH_FORMS(all, broadcast, whole, out, root),
                             BOTH_FORMS(2, scatter, whole, out, root),
                             BOTH_FORMS(all, all_to_all, whole, out),
                             BOTH_FORMS(all, all_to_all_v, whole, out, counts, counts),
                             BOTH_FORMS(all, exchange, whole, right, out, left)};
#undef BOTH_FORMS
  std::vector<Array<int>> outputs;
  std::vector<std::vector<int>> expected;
  for (const Case& each : cases) {
    const Array<int> output(context, each.count, -7);
    each.blocking(output);
    expected.push_back(output.get());
    outputs.emplace_back(context, each.count, -7);
  }
  std::vector<Request> requests = {world.ibarrier()};
  for (std::size_t index = 0; index < cases.size(); ++index)
    requests.push_back(cases[index].start(outputs[index]));
  for (; !requests.empty(); requests.pop_back()) requests.back().wait();
  for (std::size_t index = 0; index < cases.size(); ++index)
    EXPECT_EQ(outputs[index].get(), expected[index]) << "case " << index;
}

TEST_F(Requests, OfARedistributionKeepItsPlanAndItsSource) {
  const Mesh mesh(context, {{"dp", kRest}});
  const DistTensor target(mesh, {6, 4}, DType::f32, {});
  const DistTensor expected(mesh, {6, 4}, DType::f32, {});
  expected.fill_uniform({3}, 1, 2);
  Request request;
  {
    const DistTensor source(mesh, {6, 4}, DType::f32, {{"dp"}, {}});
    source.fill_uniform({3}, 1, 2);
    request = Redistribution(source, target).irun(source, target);
  }
  request.wait();
  EXPECT_EQ(read(target.local()), read(expected.local()));
}

TEST_F(Requests, CanBePolledAndOrderedAgainstStreams) {
  const Array<int> source(context, ramp_of(rank, 3));
  const Array<int> sums(context, 3);
  const Array<int> copy(context, 3);
  const std::array streams = {context.make_stream("before"), context.make_stream("after")};
  cast(source, sums, {streams[0]});
  const Request request = world.iall_reduce(sums, sums, {.op = Op::max, .stream = streams[0]});
  streams[1].wait(request.event());
  cast(sums, copy, {streams[1]});
  while (!request.test()) std::this_thread::yield();
  streams[1].synchronize();
  EXPECT_EQ(copy.get(), ramp_of(size - 1, 3));
  EXPECT_TRUE(Request().test());
}

TEST_F(Requests, RunACallbackOnceAndKeepTheirBuffersUntilThen) {
  auto values = std::make_shared<Array<int>>(context, 5, 1);
  const std::weak_ptr watched = values;
  std::atomic<int> calls = 0;
  const Request request = world.iall_reduce(*values, *values);
  request.keep(values);
  request.then(
      [&](const Error* error) { calls += error == nullptr && !watched.expired() ? 1 : 100; });
  request.wait();
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(std::exchange(values, {})->get(), std::vector(5, size));
  EXPECT_TRUE(watched.expired());
  request.then([&](const Error* /*error*/) { ++calls; });
  EXPECT_EQ(calls, 2);
}

TEST_F(Requests, ThatAreDetachedFinishWhileTheApplicationIsElsewhere) {
  NEEDS_RANKS(has_thread_multiple());
  const auto values = std::make_shared<Array<int>>(context, 5, 1);
  std::promise<bool> succeeded;
  {
    const Request request = world.iall_reduce(*values, *values);
    request.keep(values);
    request.then([&](const Error* error) { succeeded.set_value(error == nullptr); });
    request.detach();
  }
  EXPECT_TRUE(succeeded.get_future().get());
  EXPECT_EQ(values->get(), std::vector(5, size));
}

TEST_F(Requests, AreWaitedForByTheirDestructor) {
  const Array<int> values(context, 5, 1);
  if (rank == 0) fall_behind();
  std::ignore = world.iall_reduce(values, values);
  EXPECT_EQ(values.get(), std::vector(5, size));
}

TEST_F(Requests, ACallbackThatThrowsFailsItsRequestAndNothingElse) {
  const Request request = world.ibarrier();
  request.then([](const Error* /*error*/) { throw Error(ErrorCode::io, "the user's own"); });
  EXPECT_TRUE(fails(ErrorCode::io, {"callback threw: the user's own"}, [&] { request.wait(); }));
  world.barrier();
}

TEST_F(Requests, ACallbackMayDropItsRequestButNotEndTheContext) {
  Request request = world.ibarrier();
  request.wait();
  request.then([&](const Error* /*error*/) {
    EXPECT_TRUE(fails(ErrorCode::misuse, {"Context::fail cannot run in a request's callback"},
                      [&] { context.fail(std::runtime_error("too soon")); }));
    request = {};
  });
  EXPECT_FALSE(request);
  world.barrier();
}

TEST_F(Requests, ThatAreDetachedReportATimeoutToTheirCallback) {
  NEEDS_HOST("the whole context would fail");
  NEEDS_RANKS(size == 2);
  const Context own(MPI_COMM_WORLD, {.timeout = kTimeout, .log = LogLevel::off});
  const Group group = own.world().duplicate({.timeout = std::chrono::milliseconds(50)});
  int value = 0;
  std::atomic<bool> is_over = false;
  if (rank == 0) {
    const Request request = group.irecv({&value, 1}, 1);
    request.then([&](const Error* error) {
      EXPECT_TRUE(mentions(error != nullptr ? error->what() : "", {"\"request\"", "0.05 s"}));
      is_over = true;
    });
    request.detach();
  }
  for (int done = 0; done == 0; own.world().broadcast({&done, 1}, {&done, 1}, 0)) {
    done = is_over ? 1 : 0;
    own.world().barrier();
  }
  EXPECT_TRUE(rank != 0 || fails(ErrorCode::timeout, {"0.05 s"}, [&] { group.barrier(); }));
}

TEST_F(Requests, AreRefusedAsBlockingCallsAre) {
  const Array<int> two(context, 2);
  const Array<int> three(context, 3);
  EXPECT_TRUE(refused({"all_reduce on group \"world\"", "requests_test.cpp", "the output holds 3"},
                      [&] { std::ignore = world.iall_reduce(two, three); }));
  world.iall_reduce(two, two).wait();
}

TEST_F(Requests, ThatAreCancelledFailTheirGroupAndTellTheirCallback) {
  NEEDS_RANKS(size > 1);
  const Array<int> value(context, 1);
  const Group group = world.duplicate();
  std::optional<ErrorCode> heard;
  if (rank == 0) {
    const Request request = group.irecv(value, 1);
    request.then([&](const Error* error) { heard = error->code(); });
    request.cancel();
    EXPECT_EQ(heard, ErrorCode::cancelled);
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"request was cancelled"}, [&] { request.wait(); }));
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"request was cancelled"}, [&] { group.barrier(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST(CancelledReceive, IsNoFailureOfTheContextAndReachesASenderOnAnyNode) {
  NEEDS_HOST("cancelling fails the whole context");
  NEEDS_RANKS(world_size() == 2);
  std::vector<int> values(1'000'000);
  for (const std::vector<int>& nodes : {std::vector{0}, std::vector{0, 1}}) {
    Context context(MPI_COMM_WORLD, {.timeout = kTimeout, .pretend_nodes = nodes});
    const std::array groups = {context.world().duplicate(), context.world().duplicate()};
    EXPECT_EQ(groups[1].name(), "world/duplicate 2");
    if (context.rank() == 0) groups[0].irecv(values, 1).cancel();
    context.close();

    const Context other(MPI_COMM_WORLD,
                        {.timeout = kTimeout, .log = LogLevel::off, .pretend_nodes = nodes});
    const Group group = other.world().duplicate();
    if (other.rank() == 0) group.irecv(values, 1).cancel();
    other.world().barrier();
    const auto send = [&] {
      for (int turn = 0; turn < 20; ++turn) group.send(values, 0);
    };
    EXPECT_TRUE(other.rank() == 0 ||
                fails(ErrorCode::peer_failed, {"has left the group", "cancelled"}, send));
    other.world().barrier();
  }
}

TEST_F(Requests, AreCancelledByUnwinding) {
  NEEDS_RANKS(size > 1);
  const Array<int> value(context, 1);
  if (rank == 0) {
    EXPECT_TRUE(fails(ErrorCode::io, {"the user's own"}, [&] {
      const Request request = world.iall_reduce(value, value);
      throw Error(ErrorCode::io, "the user's own");
    }));
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"because of an exception"}, [&] { world.barrier(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(Requests, AStreamsWorkCanBeCancelledToo) {
  NEEDS_RANKS(size > 1);
  const Array<int> value(context, 1);
  const Stream side = context.make_stream("side");
  side.cancel();
  world.all_reduce(value, value, {.stream = side});
  side.synchronize();
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    world.recv(value, 1, {.stream = side});
    side.cancel();
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"stream \"side\" was cancelled"},
                      [&] { side.synchronize(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

class PostedReceives : public Placed {
 protected:
  /// Long enough that no channel can hold it, so that a send needs its receive.
  const std::size_t count = 20 + (6 * GetParam().options.chunk_bytes / sizeof(int));
  const int left = (rank + size - 1) % size;
  const int right = (rank + 1) % size;
};

TEST_P(PostedReceives, DoNotBlockLaterSendsOrCollectives) {
  NEEDS_RANKS(size > 1);
  const Group other = world.duplicate();
  const std::array sent = {Array<int>(context, count, rank), Array<int>(context, count, -rank)};
  const std::array received = {Array<int>(context, count, 99), Array<int>(context, count, 99)};
  // Neighbours post their receives on the two groups in opposite orders.
  std::vector<Request> requests;
  for (const int index : {rank % 2, 1 - (rank % 2)}) {
    requests.push_back(index == 0 ? world.irecv(received[0], left)
                                  : other.irecv(received[1], right));
  }
  world.barrier();
  requests.push_back(other.isend(sent[1], left));
  requests.push_back(world.isend(sent[0], right));
  for (const Request& request : requests) request.wait();
  EXPECT_EQ(received[0].get(), std::vector(count, left));
  EXPECT_EQ(received[1].get(), std::vector(count, -right));
}

TEST_P(PostedReceives, AndTheirSendsMayBothBePendingDuringOtherCalls) {
  NEEDS_RANKS(size == 2);
  const Array one(context, 1, 1);
  const std::array<std::function<void()>, 2> others = {[&] { world.all_reduce(one, one); },
                                                       [&] { std::ignore = world.duplicate(); }};
  for (const std::function<void()>& other_call : others) {
    for (const bool receiver_blocks : {false, true}) {
      const Array<int> values(context, count, rank);
      const Request request = rank == 0 ? world.isend(values, 1) : world.irecv(values, 0);
      if (rank == 1 && receiver_blocks) request.wait();
      other_call();
      request.wait();
      EXPECT_EQ(values.get(), std::vector(count, 0));
    }
  }
}

TEST_P(PostedReceives, DoNotBlockABlockingSend) {
  NEEDS_RANKS(size > 1);
  const Array<int> sent(context, count, rank);
  const Array<int> received(context, count, 99);
  const Request request = world.irecv(received, left);
  world.send(sent, right);
  request.wait();
  EXPECT_EQ(received.get(), std::vector(count, left));
}

RUN_IN_ALL_PLACEMENTS(PostedReceives);

}  // namespace
}  // namespace meshard::test
