// Ranks that disagree on a GPU call, with default settings.

#include "checkpoint/helpers.hpp"
#include "comm/diagnostics/comparison_tree.hpp"
#include "meshard/cuda.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

/// Checks at its end that at least one rank has heard of the mismatch, if one was expected.
struct SomeRankHears {
  SomeRankHears() = default;
  SomeRankHears(const SomeRankHears&) = delete;
  SomeRankHears& operator=(const SomeRankHears&) = delete;
  ~SomeRankHears() {
    if (!has_heard) return;
    int ranks = *has_heard ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT_GT(ranks, 0);
  }

  std::optional<bool> has_heard;
};

/// The parameter is what NCCL makes of a mismatch.
class Compared : public testing::TestWithParam<sim::Mismatch> {
 protected:
  static ContextOptions options() {
    const ContextOptions chosen = on_tested_device();
    sim::configure({.gpus = 16, .mismatch = GetParam()});
    return chosen;
  }

  void SetUp() override { NEEDS_RANKS(size > 1); }

  /// The action must throw a mismatch before any deadline. Without a thread for MPI, that holds
  /// only for some rank: the others may first see its abort, or in a ring nothing yet.
  void expect_mismatch(std::initializer_list<std::string> parts,
                       const std::function<void()>& action) {
    std::optional<Error> thrown;
    const testing::AssertionResult result = fails(ErrorCode::mismatch, parts, [&] {
      try {
        action();
      } catch (const Error& error) {
        thrown = error;
        throw;
      }
    });
    const std::string message = thrown ? thrown->what() : "";
    EXPECT_EQ(message.find(" within "), std::string::npos) << message;
    const bool saw_the_abort = thrown && thrown->code() == ErrorCode::nccl;
    if (!is_a_ring && (has_thread_multiple() || !saw_the_abort)) {
      EXPECT_TRUE(result);
    }
    some_rank.has_heard = static_cast<bool>(result);
    if (!thrown) receive_the_error_at_the_end();
  }

  /// An error that only the destructor saw would fail the process.
  void receive_the_error_at_the_end() {
    try {
      context.close();
    } catch (const Error& error) {
      EXPECT_TRUE(mentions(error.what(), {"rank"}));
    }
  }

  /// It ends after the context, whose end releases the ranks that still wait for this one.
  SomeRankHears some_rank;
  Context context{MPI_COMM_WORLD, options()};
  Group world = context.world();
  int rank = context.rank();
  int size = context.size();
  bool is_last = rank == size - 1;
  bool is_a_ring = size > detail::ComparisonTree::kFanOut && !has_thread_multiple();
  Array<float> values{context, 100, 1};
  Stream side = context.make_stream("side");
};

TEST_P(Compared, CallsThatMatchPassHoweverFarARankRunsAhead) {
  const std::vector<std::size_t> ones(size, 1);
  if (is_last) MPI_Barrier(MPI_COMM_WORLD);
  const std::vector<sim::Launch> launches = sim::launches_of([&] {
    for (std::size_t call = 0; call < 20; ++call) {
      world.all_reduce(values.slice(call, 1), values.slice(call, 1), {.stream = side});
    }
  });
  EXPECT_EQ(launches.size(), 20U);
  if (!is_last) MPI_Barrier(MPI_COMM_WORLD);
  world.all_to_all_v(values.slice(0, size), values.slice(50, size), ones, ones, {side});
  side.synchronize();
  EXPECT_EQ(values.get()[50 + size - 1], size);
}

TEST_P(Compared, PendingCallsKeepTheirOwnCounts) {
  if (is_last) MPI_Barrier(MPI_COMM_WORLD);
  for (const std::size_t count : {3, 1, 2}) {
    const std::vector<std::size_t> counts(size, count);
    world.all_to_all_v(values.slice(0, count * size), values.slice(50, count * size), counts,
                       counts, {side});
  }
  if (!is_last) MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_NO_THROW(side.synchronize());
}

// An empty call is over on the GPU at once, as a short broadcast can be on its root.
TEST_P(Compared, AWaitIsNotHeldByCallsThatItDoesNotFollow) {
  const Event before = context.make_event();
  const Stream other = context.make_stream("other");
  const View none = values.slice(0, 0);
  if (!is_last) MPI_Barrier(MPI_COMM_WORLD);
  side.record(before);
  world.all_reduce(none, none, {.stream = side});
  ASSERT_EQ(cudaStreamSynchronize(cuda::native(side)), cudaSuccess);
  EXPECT_TRUE(before.reached());
  other.synchronize();
  if (is_last) MPI_Barrier(MPI_COMM_WORLD);
  side.synchronize();
}

TEST_P(Compared, ACountShowsBothSidesAtTheNextWait) {
  const View mine = values.slice(0, is_last ? 9 : 8);
  expect_mismatch({"stream \"side\"", "disagree on call 2",
                   "calls all_reduce (sum) of 8 f32 (comparison_test.cpp:",
                   "calls all_reduce (sum) of 9 f32 (comparison_test.cpp:"},
                  [&] {
                    world.barrier({side});
                    world.all_reduce(mine, mine, {.stream = side});
                    side.synchronize();
                  });
}

// NCCL is given the same sum on all ranks, and finishes it.
TEST_P(Compared, AnEventIsNotReachedBehindCallsThatNcclCannotTellApart) {
  const Event done = context.make_event();
  expect_mismatch({"all_reduce (sum)", "all_reduce (avg)"}, [&] {
    world.all_reduce(values, values, {.op = is_last ? Op::avg : Op::sum, .stream = side});
    side.record(done);
    while (!done.reached()) fall_behind();
  });
}

TEST_P(Compared, ARankWhoseCallIsEmptyHearsToo) {
  const View mine = values.slice(0, is_last ? 0 : 8);
  expect_mismatch({"of 8 f32", "of 0 f32"}, [&] { world.all_reduce(mine, mine); });
}

TEST_P(Compared, SlicesOfSymmetricBuffersMustBeTheSame) {
  const Buffer buffer = world.allocate(16, DType::f32, {.symmetric = true});
  const View mine = buffer.view().slice(is_last ? 4 : 0, 8);
  expect_mismatch({"the same slice of a symmetric buffer"}, [&] { world.all_reduce(mine, mine); });
}

TEST_P(Compared, TheReceiverOfAMessageComparesIt) {
  NEEDS_RANKS(size == 2);
  if (rank == 0) world.send(values.slice(0, 3), 1, {side});
  if (rank == 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch,
                      {"rank 0 calls send of 3 f32", "rank 1 calls recv of 4 f32"},
                      [&] { world.recv(values.slice(0, 4), 0); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  // The sender hears only that its peer has failed, at the latest when its context ends.
  if (rank != 0) return;
  try {
    context.close();
    ADD_FAILURE() << "the sender got no error";
  } catch (const Error& error) {
    EXPECT_TRUE(mentions(error.what(), {"rank 1"}));
  }
}

TEST_P(Compared, EachPairsCountsMustFit) {
  const std::vector<std::size_t> sent(size, 1);
  std::vector<std::size_t> expected = sent;
  expected[0] = rank == 1 ? 3 : 1;
  const bool names_the_pair = is_a_ring || (rank == 1 && size <= detail::ComparisonTree::kFanOut);
  expect_mismatch(
      {names_the_pair ? "rank 0 sends 1 element to rank 1, which expects 3" : "the ranks disagree"},
      [&] {
        world.all_to_all_v(values.slice(0, size), values.slice(50, size - 1 + expected[0]), sent,
                           expected);
      });
}

TEST_P(Compared, ACountThatIsZeroOnOneSideOnlyIsFound) {
  const std::vector<std::size_t> none(size);
  std::vector<std::size_t> counts = none;
  counts[1] = rank == 0 ? 5 : 0;
  expect_mismatch(
      {is_a_ring ? "sends 5 elements to rank 1, which expects 0" : "more or fewer elements"},
      [&] { world.all_to_all_v(values.slice(0, counts[1]), values.slice(50, 0), counts, none); });
}

// The program never asks meshard whether its call went well, and its state lies on the host.
TEST_P(Compared, NoSaveCommitsAfterIt) {
  NEEDS_RANKS(!is_a_ring);
  const SharedFolder folder;
  const DistTensor on_host(Mesh(context, {{"dp", kRest}}), {4}, DType::f32, {Replicate()},
                           {.device = Device::host});
  StateDict state(world);
  state.add("model", "w", on_host);
  // A rank that is last in time may hear of the mismatch at its own call.
  expect_mismatch({"all_reduce (sum)", "all_reduce (avg)"}, [&] {
    world.all_reduce(values, values, {.op = is_last ? Op::avg : Op::sum, .stream = side});
    size % 2 == 0 ? save(state, folder / "c") : save_async(state, folder / "c").wait();
  });
  EXPECT_EQ(folder.list(), std::vector<std::string>());
}

INSTANTIATE_TEST_SUITE_P(, Compared,
                         testing::Values(sim::Mismatch::wrong_data, sim::Mismatch::hang),
                         [](const auto& each) {
                           return each.param == sim::Mismatch::hang ? "Hangs" : "GivesWrongData";
                         });

// Without a watchdog, which would find it whatever the wait does.
TEST(ComparedWithOverlap, AWaitHearsOfItsCallBehindAnOlderOneThatIsPending) {
  NEEDS_RANKS(world_size() == 2);
  const Variable implicit("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  const Context context(MPI_COMM_WORLD, on_tested_device({.progress = ProgressMode::caller}));
  const Group other = Mesh(context, {{"dp", kRest}}).group("dp");
  const std::array values = {Array<float>(context, 8), Array<float>(context, 8)};
  const std::array streams = {context.make_stream("a"), context.make_stream("b")};
  // Rank 0's second call is empty, so it is over on the GPU long before rank 1 makes any.
  const View second = values[1].slice(0, context.rank());
  if (context.rank() == 1) fall_behind();
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"group \"dp\"", "of 0 f32", "of 1 f32"}, [&] {
    context.world().all_reduce(values[0], values[0], {.stream = streams[0]});
    other.all_reduce(second, second, {.stream = streams[1]});
    streams[1].synchronize();
  }));
}

}  // namespace
}  // namespace meshard::test
