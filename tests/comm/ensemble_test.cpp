// Several contexts in one job, which fail apart.

#include <fmt/core.h>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

/// Two members: the first two ranks of the job, and the others.
class Ensemble : public testing::Test {
 protected:
  void SetUp() override {
    NEEDS_RANKS(world_size() >= 4);
    end_shared_context();
    MPI_Comm_split(MPI_COMM_WORLD, member, 0, &comm);
  }
  void TearDown() override {
    if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
  }

  [[nodiscard]] Context start(std::vector<int> nodes = {}) const {
    return Context(comm, on_tested_device({.timeout = kTimeout,
                                           .pretend_nodes = std::move(nodes),
                                           .name = "member " + std::to_string(member)}));
  }

  static int count_ranks(const Context& context) {
    const Array one(context, 1, 1);
    context.world().all_reduce(one, one);
    return one.get()[0];
  }

  int member = world_rank() < 2 ? 0 : 1;
  MPI_Comm comm = MPI_COMM_NULL;
};

TEST_F(Ensemble, ErrorsGiveTheContextsNameAndTheWorldRank) {
  const Context context = start();
  const Array<int> two(context, 2);
  const Array<int> three(context, 3);
  EXPECT_EQ(context.name(), "member " + std::to_string(member));
  EXPECT_TRUE(refused({fmt::format("rank {} (world rank {}): all_reduce on group \"world\"",
                                   context.rank(), world_rank()),
                       fmt::format("of context \"member {}\"", member)},
                      [&] { context.world().all_reduce(two, three); }));
}

TEST_F(Ensemble, ARankThatFailsItsContextEndsOnlyThatMember) {
  for (const std::vector<int>& nodes : {std::vector{0}, std::vector{0, 1}}) {
    {
      Context context = start(nodes);
      if (member == 0) {
        EXPECT_EQ(count_ranks(context), 2);
        context.close();
      } else if (context.rank() == 1) {
        context.fail(std::runtime_error("the solver has diverged"));
        EXPECT_TRUE(fails(ErrorCode::misuse, {"has ended"}, [&] { context.world().barrier(); }));
      } else {
        EXPECT_TRUE(
            fails(ErrorCode::peer_failed,
                  {"rank 1 (world rank 3, host", "context \"member 1\"", "the solver has diverged"},
                  [&] { count_ranks(context); }));
      }
    }
    // The same ranks can start again, and no message of the failed context reaches the new one.
    EXPECT_EQ(count_ranks(start(nodes)), member == 0 ? 2 : world_size() - 2);
  }
}

TEST_F(Ensemble, ARankThatFailsAtOnceFailsNoOtherRanksConstructor) {
  NEEDS_HOST("each context would make NCCL communicators");
  for (int turn = 0; turn < 30; ++turn) {
    Context context = start();
    if (context.rank() != turn % context.size()) {
      EXPECT_TRUE(fails(ErrorCode::peer_failed, {"bad input"}, [&] { count_ranks(context); }));
    }
    context.fail(std::runtime_error("bad input"));
  }
}

// The shared memory tells a waiting rank of the failure sooner than any message does.
TEST_F(Ensemble, TheCauseOfAFailureIsPassedFromRankToRank) {
  NEEDS_HOST("the ranks of a GPU context hear of a failure through messages alone");
  Context context = start();
  std::vector<int> value(1);
  const int next = context.rank() + 1;
  const auto pass_turn = [&] {
    if (context.rank() > 0) MPI_Send(nullptr, 0, MPI_INT, context.rank() - 1, 0, comm);
  };
  if (next == context.size()) {
    const Request pending = context.world().irecv(value, 0);
    context.fail(std::runtime_error("the solver has diverged"));
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"context ended", "the solver has diverged"},
                      [&] { pending.wait(); }));
  } else {
    MPI_Recv(nullptr, 0, MPI_INT, next, 0, comm, MPI_STATUS_IGNORE);
    EXPECT_TRUE(fails(ErrorCode::peer_failed,
                      {fmt::format("rank {} ", context.size() - 1), "the solver has diverged"},
                      [&] { context.world().recv(value, next); }));
  }
  pass_turn();
}

TEST_F(Ensemble, ARankWhoseExceptionDestroysItsContextIsNotWaitedFor) {
  NEEDS_HOST("NCCL's own error may come first");
  const auto run = [&] {
    const Context context = start();
    if (context.rank() == 1) throw Error(ErrorCode::io, "the user's own");
    count_ranks(context);
  };
  if (world_rank() == 1 || world_rank() == 3) {
    EXPECT_TRUE(fails(ErrorCode::io, {"the user's own"}, run));
  } else {
    EXPECT_TRUE(fails(ErrorCode::peer_failed,
                      {"has ended its context after an error", "Context::fail"}, run));
  }
}

// The calls are on the host. A failure on a GPU may reach the other ranks through NCCL first.
TEST(ContextClose, ThrowsOnRanksWhoseOwnCallsSucceeded) {
  NEEDS_RANKS(world_size() >= 3);
  Context context(MPI_COMM_WORLD, on_tested_device({.timeout = kTimeout, .name = "member"}));
  const bool is_in_pair = context.rank() == 1 || context.rank() == 2;
  if (is_in_pair) {
    std::vector<float> values(context.rank());
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"the ranks disagree"},
                      [&] { context.make_group({1, 2}).all_reduce(values, values); }));
  }
  // A rank that has failed waits only briefly for the others.
  MPI_Barrier(MPI_COMM_WORLD);
  if (is_in_pair) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"the ranks disagree"}, [&] { context.close(); }));
    return;
  }
  const auto close_as_the_manual_does = [&] {
    try {
      context.close();
    } catch (const Error& error) {
      context.fail(error);
      throw;
    }
  };
  EXPECT_TRUE(fails(
      ErrorCode::peer_failed,
      {"ending the context: rank 1 (", "of context \"member\" has failed", "of 1 f32", "of 2 f32"},
      close_as_the_manual_does));
}

}  // namespace
}  // namespace meshard::test
