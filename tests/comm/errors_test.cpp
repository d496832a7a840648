#include "support/errors.hpp"

#include "support/ranks.hpp"

namespace meshard::test {
namespace {

using Refusals = WithContext;

TEST_F(Refusals, NameTheCallAndLeaveTheGroupUsable) {
  std::vector<float> memory(std::max(200, 8 * size));
  const auto floats = [&](std::size_t offset, int count) {
    return View(memory).slice(offset, count);
  };
  const std::string who = "rank " + std::to_string(rank) + ": ";
  const std::string needed = std::to_string(size) + " x 7 = " + std::to_string(7 * size);
  const Stream side = context.make_stream("side");

  EXPECT_TRUE(refused({who + "all_gather on group \"world\"", "errors_test.cpp:",
                       "the output holds 20 elements, but " + needed + " are needed"},
                      [&] { world.all_gather(floats(0, 7), floats(100, 20)); }));
  EXPECT_TRUE(refused({"reduce_scatter", "stream \"side\"", "the input holds 20", needed}, [&] {
    world.reduce_scatter(floats(0, 20), floats(100, 7), {.stream = side});
  }));
  EXPECT_TRUE(refused({"all_reduce", "holds 6 elements, but 7"},
                      [&] { world.all_reduce(floats(0, 7), floats(100, 6)); }));

  EXPECT_TRUE(
      refused({"overlap", "same view"}, [&] { world.all_reduce(floats(0, 7), floats(6, 7)); }));
  EXPECT_TRUE(refused(
      {"overlap"}, [&] { world.all_reduce(floats(0, 7), View(memory.data(), 7, DType::bf16)); }));
  const std::string own_slice = "element " + std::to_string(7 * rank);
  EXPECT_TRUE(refused({"overlap", own_slice + " of the output"},
                      [&] { world.all_gather(floats((7 * rank) + 1, 7), floats(0, 7 * size)); }));
  EXPECT_TRUE(refused({"overlap", own_slice + " of the input"}, [&] {
    world.reduce_scatter(floats(0, 7 * size), floats((7 * rank) + 1, 7));
  }));
  EXPECT_TRUE(refused({"in place cannot accumulate"}, [&] {
    world.reduce_scatter(floats(0, size), floats(rank, 1), {.accumulate = true});
  }));

  std::vector<int> integers(7, 1);
  const View null(nullptr, 7, DType::f32);
  const View negative(memory.data(), static_cast<std::size_t>(-1));
  EXPECT_TRUE(
      refused({"i32 cannot be cast to f32"}, [&] { world.all_reduce(integers, floats(0, 7)); }));
  EXPECT_TRUE(refused({"null pointer"}, [&] { world.all_reduce(floats(0, 7), null); }));
  EXPECT_TRUE(refused({"negative"}, [&] { world.all_reduce(negative, negative); }));

  world.all_reduce(integers, integers, {.stream = side});
  side.synchronize();
  EXPECT_EQ(integers, std::vector(7, size));
}

TEST_F(Refusals, OfRootsPeersOpsAndCounts) {
  std::vector<float> memory(200);
  const auto floats = [&](std::size_t offset, int count) {
    return View(memory).slice(offset, count);
  };
  const View in = floats(0, size);
  const View out = floats(100, size);
  const std::string range = "ranks run from 0 to " + std::to_string(size - 1);
  EXPECT_TRUE(
      refused({"broadcast", "the root is -1", range}, [&] { world.broadcast(in, out, -1); }));
  EXPECT_TRUE(refused({"reduce on", "the root is"}, [&] { world.reduce(in, out, size); }));
  EXPECT_TRUE(refused({"the receiver is -1", range}, [&] { world.send(in, -1); }));
  EXPECT_TRUE(refused({"the sender is 99"}, [&] { world.recv(out, 99); }));
  EXPECT_TRUE(refused({"reach itself only by an exchange"}, [&] { world.send(in, rank); }));
  EXPECT_TRUE(refused({"no form in place"}, [&] { world.exchange(in, rank, in, rank); }));
  EXPECT_TRUE(
      refused({"overlap"}, [&] { world.all_to_all(floats(0, 2 * size), floats(1, 2 * size)); }));
  EXPECT_TRUE(refused({"gather", "are needed"}, [&] { world.gather(in, floats(100, 99), rank); }));
  EXPECT_TRUE(
      refused({"scatter", "are needed"}, [&] { world.scatter(floats(100, 99), in, rank); }));
  if (size > 1) {
    EXPECT_TRUE(refused({"7 elements cannot be cut into"},
                        [&] { world.all_to_all(floats(0, 7), floats(100, 7)); }));
  }

  std::vector<std::size_t> counts(size, 1);
  EXPECT_TRUE(refused({"list 0 slices"}, [&] { world.all_gather_v(in, out, {}); }));
  EXPECT_TRUE(refused({"holds 50 elements, but its counts add up to"},
                      [&] { world.reduce_scatter_v(floats(0, 50), floats(100, 1), counts); }));
  EXPECT_TRUE(refused({"holds 2 elements, but the counts give this rank 1"},
                      [&] { world.all_gather_v(floats(0, 2), out, counts); }));
  std::vector<std::size_t> more = counts;
  ++more[rank];
  EXPECT_TRUE(refused({"sends itself 1 elements, but expects 2"},
                      [&] { world.all_to_all_v(in, floats(100, size + 1), counts, more); }));
  counts[0] = static_cast<std::size_t>(-3);
  EXPECT_TRUE(refused({"slice 0", "negative"}, [&] { world.all_gather_v(in, out, counts); }));

  std::vector<Float8E4M3> narrow(2);
  std::vector<std::complex<float>> complex(2);
  EXPECT_TRUE(refused({"f8_e4m3 can be moved, but not reduced"},
                      [&] { world.all_reduce(narrow, narrow); }));
  EXPECT_TRUE(refused({"have no max"}, [&] { world.all_reduce(complex, complex, {Op::max}); }));
  EXPECT_TRUE(
      refused({"c64 cannot be cast to f32"}, [&] { world.all_reduce(complex, floats(0, 2)); }));
  EXPECT_TRUE(refused({"only a sum or an average can accumulate"},
                      [&] { world.reduce_scatter(in, floats(100, 1), {Op::min, true}); }));
  world.barrier();
}

TEST_F(Refusals, StreamsAndEventsBelongToOneContext) {
  const Context other(MPI_COMM_WORLD);
  const Stream foreign = other.make_stream("foreign");
  std::vector<float> values(3);
  EXPECT_TRUE(
      refused({"another context"}, [&] { world.all_reduce(values, values, {.stream = foreign}); }));
  EXPECT_TRUE(refused({"different contexts"}, [&] { foreign.record(context.make_event()); }));
  EXPECT_TRUE(refused({"needs a name"}, [&] { std::ignore = context.make_stream(""); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"empty handle"}, [] { Stream().synchronize(); }));
}

TEST_F(Refusals, OnOneRankSpareTheOthersTheDeadline) {
  NEEDS_RANKS(size == 3);
  std::vector<float> values(8);
  const auto call = [&] { world.all_reduce(values, View(values).slice(0, rank == 1 ? 7 : 8)); };
  EXPECT_TRUE(rank == 1
                  ? refused({"holds 7"}, call)
                  : fails(ErrorCode::peer_failed, {"rank 1 ", "was refused", "holds 7"}, call));
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(Refusals, OnAllRanksAndThenOnOneSpareThemToo) {
  NEEDS_RANKS(size == 2);
  std::vector<float> values(8);
  const auto call = [&](std::size_t count) {
    world.all_reduce(values, View(values).slice(0, count));
  };
  EXPECT_TRUE(refused({"holds 6"}, [&] { call(6); }));
  EXPECT_TRUE(rank == 1 ? refused({"holds 7"}, [&] { call(7); })
                        : fails(ErrorCode::peer_failed, {"rank 1 ", "holds 7"}, [&] { call(8); }));
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(Refusals, OnOneRankHarmNoOneIfItTriesAgain) {
  std::vector<int> values(8, 1);
  if (rank == size - 1) {
    EXPECT_TRUE(refused({"holds 7"}, [&] { world.all_reduce(values, View(values).slice(0, 7)); }));
    fall_behind();
  }
  world.all_reduce(values, values);
  EXPECT_EQ(values[7], size);
}

class Mismatches : public Placed {
 protected:
  void SetUp() override { NEEDS_RANKS(size > 1); }

  /// The last rank makes the odd call. All must hear of it, and again at their next call.
  void expect_mismatch(const std::string& odd, const std::function<void()>& odd_call) {
    const std::string usual = "rank 0 calls all_reduce (sum) of 6 f32";
    const std::string theirs = "rank " + std::to_string(size - 1) + " calls " + odd;
    const auto usual_call = [&] { world.all_reduce(first(6), first(6)); };
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"call 1", usual, theirs},
                      rank == size - 1 ? odd_call : usual_call));
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"call 1", usual, theirs}, usual_call));
    EXPECT_TRUE(
        fails(ErrorCode::mismatch, {theirs}, [&] { std::ignore = world.allocate(1, DType::f32); }));
  }

  View first(std::size_t count) { return View(memory).slice(0, count); }

  std::vector<float> memory = std::vector<float>(100'000);
};

TEST_P(Mismatches, OfCount) {
  expect_mismatch("all_reduce (sum) of 100000 f32", [&] { world.all_reduce(memory, memory); });
}

TEST_P(Mismatches, CarryTheFlightRecord) {
  for (int call = 0; call < 20; ++call) world.barrier();
  try {
    world.all_reduce(first(rank == 0 ? 1 : 2), first(rank == 0 ? 1 : 2));
    ADD_FAILURE() << "the counts differ";
  } catch (const Error& error) {
    EXPECT_TRUE(mentions(error.what(), {"The last operations of rank", "done    call 20 on"}));
    EXPECT_TRUE(mentions(error.flight_record(), {"done    call 1 on", " call 21 on group"}));
  }
}

TEST_P(Mismatches, OfCountZero) {
  expect_mismatch("all_reduce (sum) of 0 f32", [&] { world.all_reduce(first(0), first(0)); });
}

TEST_P(Mismatches, OfOp) {
  expect_mismatch("all_reduce (avg)", [&] { world.all_reduce(first(6), first(6), {Op::avg}); });
}

TEST_P(Mismatches, OfDType) {
  std::vector<double> wide(6);
  expect_mismatch("all_reduce (sum) of 6 f32 into f64", [&] { world.all_reduce(first(6), wide); });
}

TEST_P(Mismatches, OfAccumulation) {
  const View output = View(memory).slice(size, 1);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"f32, accumulating"},
                    [&] { world.reduce_scatter(first(size), output, {.accumulate = rank == 0}); }));
}

TEST_P(Mismatches, OfCollectiveOnAStream) {
  expect_mismatch("all_gather of 6 f32", [&] {
    const Stream side = context.make_stream("side");
    world.all_gather(first(6), View(memory).slice(6, 6 * static_cast<std::size_t>(size)), {side});
    side.synchronize();
  });
}

// Each rank takes itself for the root and only sends, so it may learn of that at its next call.
TEST_P(Mismatches, OfRoot) {
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"call 1", "broadcast of 6 f32, root 0"}, [&] {
    world.broadcast(first(6), first(6), rank);
    world.barrier();
  }));
}

TEST_P(Mismatches, OfUnevenCounts) {
  std::vector<std::size_t> counts(size, 1);
  counts[rank == 0 ? 0 : 1] = 2;
  const View own = View(memory).slice(100, counts[rank]);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"all_gather_v", "their lists of counts differ"},
                    [&] { world.all_gather_v(own, first(size + 1), counts); }));
}

TEST_P(Mismatches, OfOnePairsCounts) {
  const std::vector<std::size_t> sent(size, 1);
  std::vector<std::size_t> expected = sent;
  if (rank == 1) expected[0] = 3;
  const auto call = [&] {
    world.all_to_all_v(first(size), View(memory).slice(100, expected[0] + size - 1), sent,
                       expected);
  };
  // Among more than two ranks that share memory, only the receiver compares a count.
  if (rank != 1 && size > 2 && context.node_count() == 1 && GetParam().options.shm_bytes > 0) {
    call();
  } else {
    EXPECT_TRUE(
        fails(ErrorCode::mismatch, {"rank 0 sends 1 element to rank 1, which expects 3"}, call));
  }
}

RUN_IN_ALL_PLACEMENTS(Mismatches);

using FailedGroups = WithContext;

// The exception may free the buffers of other groups' work.
TEST_F(FailedGroups, PauseEnqueuedWorkWhenTheyThrow) {
  NEEDS_RANKS(size > 1);
  const Group failed = world.duplicate();
  std::vector<int> value = {rank};
  const Stream dropped = context.make_stream("dropped");
  const Stream side = context.make_stream("side");
  if (rank == 0) {
    failed.recv(value, 1, {dropped});
    dropped.cancel();
    world.recv(value, 1, {side});
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"dropped"}, [&] { failed.send(value, 1); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1) world.send(value, 0);
  fall_behind();
  EXPECT_EQ(value[0], rank);
  side.synchronize();
  EXPECT_EQ(value[0], rank == 0 ? 1 : rank);
}

using SetUpCalls = WithContext;

TEST_F(SetUpCalls, MustBeTheSameCall) {
  NEEDS_RANKS(size > 1);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"different calls", "allocate", "making a mesh"}, [&] {
    if (rank == 0) std::ignore = world.allocate(1, DType::f32);
    if (rank != 0) Mesh(context, {{"dp", kRest}});
  }));
  std::vector<float> none;
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"different calls", "allocate", "making a mesh"},
                    [&] { world.all_reduce(none, none); }));
}

}  // namespace
}  // namespace meshard::test
