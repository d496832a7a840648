#include "support/errors.hpp"

#include "support/ranks.hpp"

namespace meshard::test {
namespace {

using Refusals = WithContext;

TEST_F(Refusals, NameTheCallAndLeaveTheGroupUsable) {
  std::vector<float> memory(200);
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

RUN_IN_ALL_PLACEMENTS(Mismatches);

using SetUpCalls = WithContext;

TEST_F(SetUpCalls, MustBeTheSameCall) {
  NEEDS_RANKS(size > 1);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"is in another call"}, [&] {
    if (rank == 0) std::ignore = world.allocate(1, DType::f32);
    if (rank != 0) Mesh(context, {{"dp", kRest}});
  }));
  std::vector<float> none;
  EXPECT_TRUE(
      fails(ErrorCode::mismatch, {"is in another call"}, [&] { world.all_reduce(none, none); }));
}

}  // namespace
}  // namespace meshard::test
