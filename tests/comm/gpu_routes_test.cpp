// The two routes of the sums that meshard adds itself: through peer memory, and through NCCL.

#include <numeric>

#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

/// All ranks draw the same.
struct RandomSum {
  enum class Kind { reduce_scatter, reduce_scatter_v, all_reduce, reduce };

  RandomSum(std::mt19937_64& random, int size)
      : kind(static_cast<Kind>(random() % 4)),
        from(kFloatDTypes.at(random() % 4)),
        in_place(random() % 4 == 0),
        to(in_place ? from : kFloatDTypes.at(random() % 4)),
        symmetric(random() % 3 != 0),
        accumulate(!in_place && random() % 2 == 0),
        op(random() % 2 == 0 ? Op::avg : Op::sum),
        offset(random() % 2 == 0 ? 0 : random() % 9),
        counts(size, random() % 2 == 0 ? 64 * (1 + (random() % 40)) : random() % 3000) {
    for (std::size_t& count : counts) {
      if (kind == Kind::reduce_scatter_v) count = random() % 2 * (random() % 2000);
      total += count;
    }
  }

  /// `inputs` and `outputs` lie on the device that is to add.
  [[nodiscard]] std::vector<double> result(const Group& world, View inputs, View outputs,
                                           std::uint64_t seed) const {
    const int rank = world.rank();
    const bool scatters = kind <= Kind::reduce_scatter_v;
    const std::size_t start =
        std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0});
    const View input =
        View(inputs.data(), offset + total, from, inputs.device()).slice(offset, total);
    const std::size_t own = scatters ? counts[rank] : total;
    View output = in_place ? input.slice(scatters ? start : 0, own)
                           : View(outputs.data(), own, to, outputs.device());
    if (kind == Kind::reduce && rank != 0) output = {nullptr, 0, to, outputs.device()};
    std::mt19937_64 random((seed * 100) + rank);
    write(random_values(random, to, output.count()), output);
    write(random_values(random, from, total), input);
    const ReduceOptions whole{.op = op, .order = SumOrder::ordered};
    const ReduceScatterOptions sliced{
        .op = op, .accumulate = accumulate, .order = SumOrder::ordered};
    switch (kind) {
      case Kind::reduce_scatter: world.reduce_scatter(input, output, sliced); break;
      case Kind::reduce_scatter_v: world.reduce_scatter_v(input, output, counts, sliced); break;
      case Kind::all_reduce: world.all_reduce(input, output, whole); break;
      case Kind::reduce: world.reduce(input, output, 0, whole); break;
    }
    return read(output);
  }

  Kind kind;
  DType from;
  bool in_place;
  DType to;
  bool symmetric;
  bool accumulate;
  Op op;
  std::size_t offset;
  std::vector<std::size_t> counts;
  std::size_t total = 0;
};

/// Runs the same sums on the GPU and on the host, and expects equal bits.
void expect_the_hosts_bits(const std::vector<int>& nodes, bool peers) {
  SCOPED_TRACE(testing::Message() << nodes.size() << " node labels, peer memory " << peers);
  testing::internal::CaptureStderr();
  const Context context(MPI_COMM_WORLD, on_tested_device({.timeout = kTimeout,
                                                          .gpu_staging_bytes = kSmallStaging,
                                                          .pretend_nodes = nodes,
                                                          .gpu_peers = peers}));
  const Group world = context.world();
  const std::size_t room = (std::size_t{3000} * world.size()) + 8;
  const Buffer symmetric = world.allocate(room, DType::f64, {.symmetric = true});
  // Falling back to NCCL would give the right bits too, but it says so.
  EXPECT_EQ(testing::internal::GetCapturedStderr().find("cannot read each other's"),
            std::string::npos);
  const Buffer plain = context.allocate(room, DType::f64);
  const Buffer outputs = context.allocate(room, DType::f64);
  std::vector<double> host_inputs(room);
  std::vector<double> host_outputs(room);
  std::mt19937_64 random(test_seed());
  for (std::uint64_t turn = 0; turn < 40; ++turn) {
    const RandomSum sum(random, world.size());
    const std::vector<double> on_gpu =
        sum.result(world, sum.symmetric ? symmetric : plain, outputs, turn);
    EXPECT_TRUE(holds(on_gpu, sum.result(world, host_inputs, host_outputs, turn)))
        << "sum " << turn;
  }
}

TEST(GpuRoutes, BothGiveTheHostsBitsOnOneNode) {
  NEEDS_RANKS(world_size() > 1);
  for (const bool peers : {true, false}) expect_the_hosts_bits({}, peers);
}

TEST(GpuRoutes, BothGiveTheHostsBitsAcrossNodes) {
  NEEDS_RANKS(world_size() > 2);
  for (const std::vector<int>& nodes :
       {std::vector{0, 0, 1, 1, 2, 2}, {0, 1}, {0, 1, 1, 1, 2, 0}}) {
    for (const bool peers : {true, false}) expect_the_hosts_bits(nodes, peers);
  }
}

}  // namespace
}  // namespace meshard::test
