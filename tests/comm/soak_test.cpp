// Random calls with random delays, several at a time, on groups that overlap. TEST_SOAK_CALLS is
// their number in each placement, which ci/soak raises far enough to see memory grow.

#include <fmt/core.h>
#include <malloc.h>

#include <fstream>

#include "comm/api/context_state.hpp"
#include "comm/trial.hpp"
#include "core/access.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

constexpr std::size_t kCallsForPoolsToSettle = 50'000;
constexpr std::size_t kMostInFlight = 6;
constexpr std::size_t kMostLateChannels = 3;
constexpr std::size_t kLongestSoakSlice = 400;
constexpr std::size_t kBytesOfTheWidest = 16;

struct Footprint {
  std::int64_t heap = 0;      ///< Without the scratch memory, which has a bound of its own.
  std::int64_t resident = 0;  ///< Without shared memory, whose fixed rings fill up slowly.

  static Footprint now(const detail::ScratchPool& scratch) {
    const struct mallinfo2 heap = mallinfo2();
    std::int64_t pages = 0;
    std::int64_t shared_pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages >> shared_pages;
    return {static_cast<std::int64_t>(heap.uordblks + heap.hblkhd - scratch.bytes()),
            (pages - shared_pages) * sysconf(_SC_PAGESIZE)};
  }
};

class Soak : public Placed {
 protected:
  struct Pending {
    Trial trial;
    View output;
    Bytes expected;
  };

  Soak() {
    std::vector<int> order = world.ranks();
    std::shuffle(order.begin(), order.end(), shared);
    const std::vector<Axis> axes = {{"outer", kRest}, {"inner", size % 2 == 0 ? 2 : 1}};
    for (const Mesh& mesh : {Mesh(context, axes), Mesh(context, axes, {order})}) {
      groups.insert(groups.end(), {mesh.group("outer"), mesh.group("inner")});
    }
  }

  /// Place `index` of the library's buffer or of the rank's own.
  View room(std::size_t index, std::size_t count, DType dtype) {
    const View all = own() % 2 == 0 ? library : plain;
    return {all.slice(index * room_bytes, room_bytes).data(), count, dtype};
  }

  void dawdle() {
    if (own() % 8 == 0) std::this_thread::yield();
    if (own() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
    if (own() % 20'000 == 0) fall_behind();
  }

  Pending start(std::size_t index) {
    const Group& group = groups[shared() % groups.size()];
    const Trial trial(shared, group.size(), kLongestSoakSlice,
                      static_cast<Kind>(shared() % static_cast<int>(Kind::count)));
    std::mt19937_64 values(shared() + group.ranks()[0]);
    std::vector<Bytes> inputs(group.size());
    for (int each = 0; each < group.size(); ++each) {
      inputs[each] = trial.draw_values(values, trial.from, trial.input_count(each), false);
    }
    const int member = group.rank();
    const View input = room(2 * index, trial.input_count(member), trial.from);
    const View output = room((2 * index) + 1, trial.output_count(member), trial.to);
    const Bytes old =
        trial.draw_values(own, trial.to, trial.accumulate ? output.count() : 0, false);
    put_bytes(old, output);
    put_bytes(inputs[member], input);
    Bytes expected = trial.expected(member, inputs, nodes_of(context, group), old);
    dawdle();
    trial.call(group, input, output, streams[own() % streams.size()]);
    return {trial, output, std::move(expected)};
  }

  /// Says how many calls were wrong on this rank.
  std::size_t run(std::size_t calls) {
    std::size_t wrong = 0;
    for (std::size_t done = 0; done < calls;) {
      std::vector<Pending> batch;
      const std::size_t count = std::min(1 + (shared() % kMostInFlight), calls - done);
      for (; batch.size() < count; ++done) batch.push_back(start(batch.size()));
      dawdle();
      streams[1].synchronize();
      streams[2].synchronize();
      for (const Pending& each : batch) {
        const testing::AssertionResult is_right = has_bytes(each.output, each.expected);
        if (!is_right && ++wrong == 1) ADD_FAILURE() << each.trial << ": " << is_right.message();
      }
    }
    return wrong;
  }

  std::mt19937_64 shared{(test_seed() * 1000) + std::hash<std::string>()(GetParam().name)};
  std::mt19937_64 own{(test_seed() * 1000) + rank};
  std::size_t room_bytes = kLongestSoakSlice * kBytesOfTheWidest * size;
  Buffer library = world.allocate(2 * kMostInFlight * room_bytes, DType::u8);
  Buffer plain = context.allocate(2 * kMostInFlight * room_bytes, DType::u8);
  std::vector<Group> groups = {world};
  std::array<Stream, 3> streams = {Stream(), context.make_stream("a"), context.make_stream("b")};
};

TEST_P(Soak, GivesNoWrongValueAndDoesNotGrow) {
  NEEDS_HOST("GPUs run one call at a time");
  NEEDS_RANKS(size >= 4);
  const char* wanted = std::getenv("TEST_SOAK_CALLS");
  // Each rank works out all ranks' inputs, so a call's cost grows with the square of their number.
  const std::size_t calls =
      wanted != nullptr ? std::stoull(wanted) : std::clamp(64'000 / (size * size), 100, 1000);
  const detail::ScratchPool& scratch =
      *detail::Access::state(context).groups().factory().host().scratch;
  const std::size_t scratch_of_a_call = scratch.bytes();
  // Most pools, MPI's among them, find their size in the first fifth.
  std::size_t wrong = run(calls / 5);
  const Footprint before = Footprint::now(scratch);
  wrong += run(calls - (calls / 5));
  const Footprint after = Footprint::now(scratch);
  EXPECT_EQ(wrong, 0U);
  EXPECT_LE(scratch.bytes(), streams.size() * scratch_of_a_call);

  if (calls < kCallsForPoolsToSettle) return;
  std::array growth = {after.heap - before.heap, after.resident - before.resident};
  MPI_Allreduce(MPI_IN_PLACE, growth.data(), 2, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
  if (rank == 0) {
    fmt::print("{}: {} calls; a rank's heap grew by at most {} bytes, and its resident set by {}\n",
               GetParam().name, calls, growth[0], growth[1]);
  }
  // Between nodes, a rare overlap of messages adds a channel of four chunks, however late it comes.
  const ContextOptions& options = GetParam().options;
  const auto late_pipes = static_cast<std::int64_t>(
      options.pretend_nodes.empty() ? 0 : kMostLateChannels * 4 * options.chunk_bytes);
  EXPECT_LT(growth[0], (256 << 10) + late_pipes);
  EXPECT_LT(growth[1], (1 << 20) + late_pipes);
}

RUN_IN_ALL_PLACEMENTS(Soak);

}  // namespace
}  // namespace meshard::test
