// Making and releasing groups, and failing a context.

#include <malloc.h>

#include "capi/helpers.hpp"

namespace meshard::test {
namespace {

class CGroups : public WithCContext {
 protected:
  /// The context ranks that really answer in the group.
  std::vector<int> answers_in(const meshard_group* group) {
    const meshard_view all = zeros(meshard_group_size(group));
    EXPECT_OK(meshard_all_gather(group, put(sequence(1, rank)), all, nullptr));
    std::vector<int> answers;
    for (const float answer : floats_in(all)) answers.push_back(static_cast<int>(answer));
    std::vector<int> listed(answers.size());
    EXPECT_OK(meshard_group_ranks(group, listed.data()));
    EXPECT_EQ(listed, answers);
    return answers;
  }
};

TEST_F(CGroups, AreMadeFromAListByTheirMembersAlone) {
  const std::vector<int> ends = size > 1 ? std::vector{size - 1, 0} : std::vector{0};
  meshard_group_options options = MESHARD_GROUP_OPTIONS_INIT;
  options.name = "ends";
  options.timeout = 30;
  const meshard_group* group = nullptr;
  const meshard_status status =
      meshard_context_make_group(context, ends.data(), ends.size(), &options, &group);
  if (rank != 0 && rank != size - 1) {
    EXPECT_TRUE(is_refusal(status, {"does not list it"}));
    return;
  }
  EXPECT_OK(status);
  EXPECT_STREQ(meshard_group_name(group), "ends");
  EXPECT_EQ(meshard_group_timeout(group), 30);
  EXPECT_OK(meshard_group_connect(group, MESHARD_F32, MESHARD_ORDER_ORDERED));
  EXPECT_EQ(answers_in(group), ends);
  meshard_group_release(group);
}

TEST_F(CGroups, ASplitOrdersByKeyAndLeavesOutNobody) {
  const meshard_group* part = world;
  EXPECT_OK(meshard_group_split(world, rank == 1 ? MESHARD_NOBODY : 7, -rank, nullptr, &part));
  ASSERT_EQ(part == nullptr, rank == 1);
  if (part == nullptr) return;
  std::vector<int> expected;
  for (int other = size - 1; other >= 0; --other) {
    if (other != 1) expected.push_back(other);
  }
  EXPECT_EQ(answers_in(part), expected);
  EXPECT_STREQ(meshard_group_name(part), "world/7");

  MPI_Comm comm = MPI_COMM_NULL;
  EXPECT_OK(meshard_group_make_mpi_comm(part, &comm));
  meshard_group_release(part);
  std::vector<int> answers(expected.size());
  MPI_Allgather(&rank, 1, MPI_INT, answers.data(), 1, MPI_INT, comm);
  EXPECT_EQ(answers, expected);
  MPI_Comm_free(&comm);
}

TEST_F(CGroups, ADuplicateInheritsItsTimeoutAndThenHasItsOwn) {
  const meshard_group* copy = nullptr;
  EXPECT_OK(meshard_group_duplicate(world, nullptr, &copy));
  EXPECT_EQ(answers_in(copy), answers_in(world));
  EXPECT_EQ(meshard_group_timeout(copy), 60);
  EXPECT_OK(meshard_group_set_timeout(copy, MESHARD_NO_TIMEOUT));
  EXPECT_EQ(meshard_group_timeout(copy), kNoTimeout.count());
  EXPECT_EQ(meshard_group_timeout(world), 60);
  EXPECT_TRUE(is_refusal(meshard_group_set_timeout(copy, -1), {"timeout is -1 seconds"}));
  EXPECT_TRUE(is_refusal(meshard_group_duplicate(copy, nullptr, nullptr),
                         {"meshard_group_duplicate: `copy` is NULL"}));
  meshard_group_release(copy);
}

TEST_F(CGroups, OutliveTheirMeshUntilTheLastReferenceIsReleased) {
  const meshard_axis axis = {"y", MESHARD_REST};
  meshard_mesh* line = nullptr;
  const meshard_group* first = nullptr;
  const meshard_group* second = nullptr;
  EXPECT_OK(meshard_mesh_create(context, &axis, 1, nullptr, &line));
  EXPECT_OK(meshard_mesh_group(line, "y", &first));
  EXPECT_OK(meshard_mesh_group(line, "y", &second));
  EXPECT_EQ(first, second);
  meshard_mesh_destroy(line);
  meshard_group_release(first);
  EXPECT_EQ(answers_in(second), answers_in(world));
  meshard_group_release(second);
  meshard_group_release(nullptr);
}

TEST_F(CGroups, TakeNoMemoryWhenTheyAreFetchedOrMadeAndReleasedInALoop) {
  // Handles are local, and more ranks would only make the loop slow.
  NEEDS_RANKS(size == 1);
  const auto heap_after = [&](int first, int last) {
    for (int turn = first; turn < last; ++turn) {
      const std::string name = "axis" + std::to_string(turn);
      const meshard_axis axis = {name.c_str(), MESHARD_REST};
      meshard_mesh* line = nullptr;
      const meshard_group* fetched = nullptr;
      const meshard_group* copy = nullptr;
      EXPECT_OK(meshard_mesh_create(context, &axis, 1, nullptr, &line));
      EXPECT_OK(meshard_mesh_group(line, axis.name, &fetched));
      EXPECT_OK(meshard_group_duplicate(fetched, nullptr, &copy));
      meshard_mesh_destroy(line);
      meshard_group_release(fetched);
      meshard_group_release(copy);
      for (int fetch = 0; fetch < 10; ++fetch) EXPECT_EQ(meshard_context_world(context), world);
    }
    return mallinfo2().uordblks;
  };
  // The first turns fill the context's caches and records, which have a limit.
  const std::size_t warm = heap_after(0, 2000);
  // The flight recorder holds a changing number of groups' counters. A leak would take megabytes.
  EXPECT_LE(heap_after(2000, 10'000), warm + 300'000);
}

TEST(CContext, LeavesItsGroupsSafeToUseAndToRelease) {
  meshard_context* context = nullptr;
  const meshard_group* copy = nullptr;
  const meshard_group* part = nullptr;
  ASSERT_EQ(meshard_context_create(MPI_COMM_WORLD, nullptr, &context), MESHARD_OK);
  EXPECT_OK(meshard_group_duplicate(meshard_context_world(context), nullptr, &copy));
  meshard_context_destroy(context);
  EXPECT_TRUE(gives(meshard_group_split(copy, 0, 0, nullptr, &part), MESHARD_ERROR_MISUSE,
                    {"context has been destroyed"}));
  meshard_group_release(copy);
}

TEST(CContext, ThatOneRankFailsGivesItsNameAndTheMessageToTheOthers) {
  meshard_context_options options = MESHARD_CONTEXT_OPTIONS_INIT;
  options.name = "member 3";
  options.timeout = MESHARD_NO_TIMEOUT;
  meshard_context* context = nullptr;
  ASSERT_EQ(meshard_context_create(MPI_COMM_WORLD, &options, &context), MESHARD_OK);
  const meshard_group* world = meshard_context_world(context);
  EXPECT_STREQ(meshard_context_name(context), "member 3");
  EXPECT_EQ(meshard_group_timeout(world), kNoTimeout.count());
  EXPECT_OK(meshard_group_set_timeout(world, 60));
  MPI_Barrier(MPI_COMM_WORLD);
  if (world_rank() == 0) {
    EXPECT_OK(meshard_context_fail(context, "the solver has diverged"));
    EXPECT_TRUE(gives(meshard_barrier(world, nullptr), MESHARD_ERROR_MISUSE, {"has ended"}));
  } else {
    EXPECT_TRUE(gives(meshard_barrier(world, nullptr), MESHARD_ERROR_PEER_FAILED,
                      {"context \"member 3\"", "the solver has diverged"}));
    // Destroying alone would wait two seconds for the rank that has left.
    EXPECT_OK(meshard_context_fail(context, nullptr));
  }
  meshard_context_destroy(context);
}

TEST(CContext, ReadsItsNameAndThreadLevelOnlyFromOptionsThatHaveThem) {
  meshard_context_options options = MESHARD_CONTEXT_OPTIONS_INIT;
  options.name = "beyond the stamp";
  options.thread_level = 9;
  meshard_context* context = nullptr;
  EXPECT_TRUE(is_refusal(meshard_context_start(nullptr, nullptr, &options, &context), {"thread"}));
  options.struct_size = offsetof(meshard_context_options, name);
  EXPECT_OK(meshard_context_start(nullptr, nullptr, &options, &context));
  EXPECT_STREQ(meshard_context_name(context), "");
  meshard_context_destroy(context);
}

}  // namespace
}  // namespace meshard::test
