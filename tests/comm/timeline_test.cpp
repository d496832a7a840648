// The trace, the counters and the flight record of a job that goes well.

#include <map>
#include <nlohmann/json.hpp>

#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

/// A span of the trace, with its track's name.
struct TracedSpan {
  int rank = 0;
  std::string track;
  nlohmann::json event;

  [[nodiscard]] double start() const { return event["ts"]; }
  [[nodiscard]] double end() const { return start() + event["dur"].get<double>(); }
};

class Timeline : public testing::Test {
 protected:
  /// Runs the job, after which rank 0 has the spans by name.
  void trace(ContextOptions options, const std::function<void(const Context&)>& job) {
    options.trace = scratch.path() / "trace.json";
    options.pretend_nodes = {0, 1, 1};
    Context context(MPI_COMM_WORLD, on_tested_device(options));
    job(context);
    context.close();
    if (world_rank() != 0) return;
    std::map<std::pair<int, int>, std::string> tracks;
    const nlohmann::json file = nlohmann::json::parse(read_file(options.trace));
    for (const nlohmann::json& event : file["traceEvents"]) {
      const std::pair<int, int> row(event["pid"], event.value("tid", 0));
      if (event["name"] == "process_name") titles.push_back(event["args"]["name"]);
      if (event["name"] == "thread_name") tracks[row] = event["args"]["name"];
      if (event["ph"] == "X")
        spans[event["name"]].push_back({row.first - 1, tracks.at(row), event});
    }
  }

  Scratch scratch;
  std::vector<std::string> titles;
  std::map<std::string, std::vector<TracedSpan>> spans;
};

TEST_F(Timeline, HasAllRanksATrackForEachStreamAndNamesAsText) {
  const std::string name = "a \"step\"\\\n\xc3\xa9},{";
  trace({}, [&](const Context& context) {
    const Array<float> values(context, 7);
    const Stream side = context.make_stream("side \"1\"");
    const TraceRange step(context, name);
    const TraceRange broken(context, "no UTF-8 \xff");
    context.world().all_reduce(values, values, {.stream = side});
    side.synchronize();
  });
  if (world_rank() != 0) return;
  // A GPU's warm-up is there too.
  std::erase_if(spans["all_reduce"],
                [](const auto& span) { return span.event["args"]["call"] == 0; });
  const auto ranks = static_cast<std::size_t>(world_size());
  ASSERT_EQ(spans["all_reduce"].size(), ranks);
  ASSERT_EQ(spans[name].size(), ranks);
  EXPECT_EQ(spans["no UTF-8 \xef\xbf\xbd"].size(), ranks);
  for (int rank = 0; rank < world_size(); ++rank) {
    const TracedSpan& call = spans["all_reduce"][rank];
    EXPECT_TRUE(titles[rank].starts_with("rank " + std::to_string(rank) + " (host "));
    EXPECT_EQ(call.rank, rank);
    EXPECT_EQ(call.track, on_gpu() ? "GPU: side \"1\"" : "side \"1\"");
    EXPECT_EQ(call.event["args"]["bytes"], 28);
    EXPECT_TRUE(mentions(call.event["args"]["group"].get<std::string>(), {"\"world\""}));
    EXPECT_EQ(spans[name][rank].track, "caller");
  }
}

// No rank leaves a barrier before all have entered it, by any clock that they share. A GPU's call
// is only known to lie between the host's entry and exit.
TEST_F(Timeline, PutsAllRanksOnOneClock) {
  trace({}, [&](const Context& context) {
    if (context.rank() == context.size() - 1) fall_behind();
    const TraceRange range(context, "on the host");
    context.world().barrier();
  });
  for (const char* name : {"barrier", "on the host"})
    ASSERT_EQ(std::ssize(spans[name]), world_rank() == 0 ? world_size() : 0);
  for (const TracedSpan& first : spans[on_gpu() ? "on the host" : "barrier"]) {
    for (const TracedSpan& second : spans["barrier"]) EXPECT_LE(first.start(), second.end() + 1);
  }
}

TEST_F(Timeline, KeepsTheLatestEventsAndSaysSo) {
  trace({.trace_events = 10}, [&](const Context& context) {
    for (int step = 0; step < 100; ++step) const TraceRange range(context, std::to_string(step));
  });
  if (world_rank() != 0) return;
  EXPECT_LE(spans.size(), 10U);
  EXPECT_EQ(std::ssize(spans["99"]), world_size());
  EXPECT_TRUE(mentions(titles.at(0), {"without its first"}));
}

TEST_F(Timeline, ThatCannotBeWrittenIsRefusedAtTheStart) {
  const ContextOptions options = on_tested_device({.trace = scratch.path() / "absent" / "t.json"});
  EXPECT_TRUE(refused({"MESHARD_TRACE", "absent/t.json", "No such file"},
                      [&] { Context(MPI_COMM_WORLD, options); }));
}

TEST_F(Timeline, OnAFullDiskIsAnErrorOnAllRanks) {
  Context context(MPI_COMM_WORLD, on_tested_device({.trace = "/dev/full"}));
  EXPECT_TRUE(fails(ErrorCode::io, {"/dev/full", "No space left"}, [&] { context.close(); }));
}

TEST(FlightRecord, GoesToAFileOnRequest) {
  const Scratch scratch;
  const std::filesystem::path folder = scratch.path() / "new";
  Context context(MPI_COMM_WORLD, on_tested_device({.flight_record = folder}));
  const Array<float> values(context, 7);
  const Stream side = context.make_stream("side");
  context.world().all_reduce(values, values, {.stream = side});
  side.synchronize();
  context.close();
  EXPECT_TRUE(mentions(read_file(folder / ("rank-" + std::to_string(world_rank()) + ".txt")),
                       {"done    call 1 ", "on group \"world\"",
                        "all_reduce (sum) of 7 f32 (timeline_test.cpp:", "28 B, stream \"side\""}));
}

/// Never on a shared context, since counters start with theirs.
class Counting : public testing::Test {
 protected:
  Context context{MPI_COMM_WORLD, on_tested_device()};
  Group world = context.world();
  int rank = context.rank();
  int size = context.size();
};

TEST_F(Counting, IsByGroup) {
  const Group dp = Mesh(context, {{"dp", kRest}}).group("dp");
  const Array<float> shard(context, 5);
  const Array<float> whole(context, std::size_t{5} * size);
  dp.all_reduce(shard, shard);
  dp.all_gather(shard, whole);
  EXPECT_EQ(dp.counters().calls, 2U);
  EXPECT_EQ(dp.counters().bytes, 20U + (20U * size));
  EXPECT_EQ(world.counters().calls, 0U);
  EXPECT_EQ(std::ranges::count(context.groups(), "dp", &Group::name), 1);
}

TEST_F(Counting, FindsTheRankThatIsMostOftenLast) {
  NEEDS_RANKS(size > 1);
  EXPECT_EQ(world.lateness().most_often_last, std::nullopt);
  const Array<float> values(context, 5);
  for (int call = 0; call < 9; ++call) {
    // After this, the others are at most a few instructions from their call.
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) fall_behind();
    world.all_reduce(values, values);
  }
  const Lateness lateness = world.lateness();
  EXPECT_EQ(lateness.most_often_last, 1);
  EXPECT_LE(lateness.times_last.at(1), 9U);
  if (rank != 1) {
    EXPECT_GT(world.counters().time_waited.count(), 0);
  }
}

}  // namespace
}  // namespace meshard::test
