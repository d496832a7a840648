// How the messages of whole operations grow with the job, measured on real ranks.

#include <numeric>

#include "checkpoint/helpers.hpp"
#include "scale/mirror.hpp"

namespace meshard::test {
namespace {

/// By operation: the most messages that any rank sent.
using Counts = std::map<std::string, long>;

// Each rank is a node, and has the same share of the data and as many true peers at each size.
Counts count_messages(MPI_Comm comm, int ranks, const std::filesystem::path& folder) {
  Counts counts;
  const auto count = [&](const char* operation, const auto& action) {
    const std::size_t before = real_messages_sent();
    action();
    auto sent = static_cast<long>(real_messages_sent() - before);
    MPI_Allreduce(&sent, &counts[operation], 1, MPI_LONG, MPI_MAX, comm);
  };
  // With small chunks, metadata that went through a collective would be long, as at full scale.
  ContextOptions options{
      .timeout = kTimeout, .chunk_bytes = 256, .pretend_nodes = std::vector<int>(ranks)};
  std::iota(options.pretend_nodes.begin(), options.pretend_nodes.end(), 0);
  std::unique_ptr<Context> context;
  count("making a context", [&] { context = std::make_unique<Context>(comm, options); });
  std::unique_ptr<Mesh> mesh;
  count("making a mesh",
        [&] { mesh = std::make_unique<Mesh>(Mesh(*context, {{"a", kRest}, {"b", 2}})); });
  count("a split", [&] { std::ignore = context->world().split(context->rank() % 2, 0); });

  const Shape shape = {std::int64_t{4} * ranks, 1024};
  const DistTensor rows(*mesh, shape, DType::f32, {{"a", "b"}, {}});
  const DistTensor blocks(*mesh, shape, DType::f32, {{"b", "a"}, {}});
  rows.fill([](Index at) { return at[0]; });
  count("a redistribution", [&] { Redistribution(rows, blocks).run(rows, blocks); });
  const DistTensor field(*mesh, shape, DType::f32, {{"a"}, {"b"}}, {.ghosts = {{1}, {true}, true}});
  count("planning a halo", [&] { field.fill_ghosts(); });
  count("a halo", [&] { field.fill_ghosts(); });
  std::vector<double> offset(1);
  count("a scan", [&] { context->world().exclusive_scan(offset, offset); });
  std::vector<std::size_t> to_next(ranks);
  to_next[(context->rank() + 1) % ranks] = 1;
  std::vector<double> arrived;
  count("a sparse all_to_all_v",
        [&] { std::ignore = context->world().all_to_all_v(offset, resizing(arrived), to_next); });
  // Each rank has a name of its own, as pipeline stages do. Data would give a block more peers.
  std::vector<float> none;
  Entries stage({{"bias" + std::to_string(context->rank()), {0}, {}, none}});
  const auto state_of = [&](const DistTensor& tensor) {
    StateDict state(context->world());
    state.add("model", "w", tensor);
    state.add("stages", stage);
    return state;
  };
  count("a save", [&] { save(state_of(rows), folder, {.block_bytes = 16'384}); });
  count("a load", [&] { load(state_of(blocks), folder); });
  count("closing", [&] { context->close(); });

  // An accumulator has one size at any scale, and is short beside the default chunk.
  const Context usual(comm, {.timeout = kTimeout, .pretend_nodes = options.pretend_nodes});
  const DistTensor terms(Mesh(usual, {{"x", kRest}}), shape, DType::f64, {{"x"}, {}});
  count("an exact sum", [&] { std::ignore = terms.dot(terms); });
  return counts;
}

// A count of a + b log2(ranks) rises by as much in each doubling. One message to each rank would
// add 8 more in the second doubling than in the first.
TEST(Growth, OfSetUpRedistributionSaveAndLoadIsLogarithmic) {
  NEEDS_RANKS(world_size() >= 32);
  const SharedFolder folder;
  std::map<int, Counts> by_ranks;
  for (const int ranks : {8, 16, 32}) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank() < ranks ? 0 : MPI_UNDEFINED, 0, &comm);
    if (comm == MPI_COMM_NULL) continue;
    EXPECT_NO_THROW(by_ranks[ranks] = count_messages(comm, ranks, folder / std::to_string(ranks)));
    MPI_Comm_free(&comm);
  }
  if (world_rank() != 0) return;
  for (const auto& [operation, of_8] : by_ranks[8]) {
    const long of_16 = by_ranks[16][operation];
    const long of_32 = by_ranks[32][operation];
    EXPECT_GT(of_8, 0) << operation;
    EXPECT_LT(of_32 - of_16, of_16 - of_8 + 4)
        << operation << ": " << of_8 << ", " << of_16 << ", " << of_32;
    RecordProperty(operation, testing::PrintToString(std::array{of_8, of_16, of_32}));
  }
}

}  // namespace
}  // namespace meshard::test
