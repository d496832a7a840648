// What one rank's plan of a redistribution costs, by the number of ranks.

#include <benchmark/benchmark.h>

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "layout/transfer.hpp"

namespace meshard {
namespace {

/// On a square mesh, which for the target may be another, with the ranks in reverse.
void plan(benchmark::State& state, const Layout& from, const Layout& to, bool reversed) {
  const auto size = static_cast<int>(state.range());
  const auto side = static_cast<int>(std::sqrt(size));
  const detail::MeshShape mesh({{"a", side}, {"b", side}}, size);
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::vector<int> others = reversed ? std::vector(ranks.rbegin(), ranks.rend()) : ranks;
  const Shape shape = {size, size};
  while (state.KeepRunning()) {
    const detail::Transfer transfer =
        detail::plan_transfer({mesh, ranks, shape, from}, {mesh, others, shape, to}, size / 3);
    if (transfer.received < size - 1) {
      detail::fail(ErrorCode::mismatch, "the plan for {} ranks receives too little", size);
    }
  }
}

void mesh_sizes(benchmark::internal::Benchmark* job) {
  job->RangeMultiplier(4)->Range(1024, 65536)->Unit(benchmark::kMillisecond);
}

// The dearest kinds, in which a rank hears from all others or many.
BENCHMARK_CAPTURE(plan, rows_to_columns, {{"a", "b"}, {}}, {{}, {"b", "a"}}, false)
    ->Apply(mesh_sizes);
BENCHMARK_CAPTURE(plan, between_meshes, {{"a", "b"}, {}}, {{}, {"a"}}, true)->Apply(mesh_sizes);
BENCHMARK_CAPTURE(plan, gather, {{"a", "b"}, {}}, {}, false)->Apply(mesh_sizes);
BENCHMARK_CAPTURE(plan, terms_to_columns, {Shard(0), Partial()}, {{}, {"a", "b"}}, false)
    ->Apply(mesh_sizes);

}  // namespace
}  // namespace meshard
