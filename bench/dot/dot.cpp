#include "dot.hpp"

#include <cmath>
#include <numeric>

#include "../flags.hpp"
#include "../table.hpp"
#include "meshard/meshard.hpp"

namespace meshard::bench {
namespace {

/// With enough separate sums that the memory sets the pace.
double plain_dot(std::span<const double> x, std::span<const double> y) {
  std::array<double, 16> sums{};
  std::size_t index = 0;
  for (; index + sums.size() <= x.size(); index += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane)
      sums[lane] += x[index + lane] * y[index + lane];
  }
  for (; index < x.size(); ++index) sums[0] += x[index] * y[index];
  double sum = std::reduce(sums.begin(), sums.end());
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return sum;
}

/// The values are normal, each times a power of two from 2^-spread to 2^spread.
Json measure(const Context& context, Race race, std::int64_t count, int spread) {
  const Mesh mesh(context, {{"x", kRest}});
  std::array<std::vector<double>, 2> on_host;
  std::array<Buffer, 2> on_gpu;
  std::array<DistTensor, 2> tensors;
  for (std::size_t which = 0; which < 2; ++which) {
    std::vector<double>& values = on_host.at(which);
    values.resize(count);
    const auto wrap = [&](View memory) {
      return DistTensor::wrap(mesh, {count * context.size()}, {Shard(0)}, {memory, {count}});
    };
    tensors.at(which) = wrap(values);
    tensors.at(which).fill_normal(which);
    for (std::int64_t index = 0; index < count; ++index)
      values[index] =
          std::ldexp(values[index], static_cast<int>((index * 7919) % ((2 * spread) + 1)) - spread);
    if (!context.gpu()) continue;
    on_gpu.at(which) = context.allocate(count, DType::f64);
    cast(values, on_gpu.at(which));
    tensors.at(which) = wrap(on_gpu.at(which));
  }
  const double expected = plain_dot(on_host[0], on_host[1]);
  const double tolerance =
      1e-9 * std::sqrt(plain_dot(on_host[0], on_host[0]) * plain_dot(on_host[1], on_host[1]));
  double result = 0;
  race.prepare = [&] { result = HUGE_VAL; };
  race.count_wrong = [&]() -> std::uint64_t {
    return std::abs(result - expected) <= tolerance ? 0 : 1;
  };
  std::vector<Runner> runners = {{"exact", [&] { result = tensors[0].dot(tensors[1]); }}};
  if (!context.gpu())
    runners.push_back({"plain", [&] { result = plain_dot(on_host[0], on_host[1]); }});
  race.run(runners);
  Json row = {{"count", count},
              {"spread", spread},
              {"exact_us", runners[0].microseconds},
              {"exact_GB/s", 16e-3 * static_cast<double>(count) / runners[0].microseconds}};
  if (context.gpu()) return row;
  row["plain_us"] = runners[1].microseconds;
  row["exact/plain"] = runners[0].microseconds / runners[1].microseconds;
  return row;
}

}  // namespace

void run_dot_bench(const Context& context, int argc, char** argv) {
  std::vector<std::int64_t> counts = {1 << 12, 1 << 18, 1 << 25};
  std::vector<int> spreads = {0, 30, 200};
  Race race;
  std::string json;
  CLI::App app("Times an exact dot product of f64, beside a plain loop and MPI_Allreduce.",
               "meshard-bench dot");
  app.add_option("--counts", counts, "The elements of each rank [4096,262144,33554432]")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 30));
  app.add_option("--spreads", spreads, "Normal values are scaled by 2^-N to 2^N [0,30,200]")
      ->delimiter(',')
      ->check(CLI::Range(0, 240));
  app.add_option("--device", "Where the vectors lie [host]")
      ->check(CLI::IsMember({"host", "cuda"}));
  add_race_flags(app, race, json);
  if (!parse_flags(app, argc, argv, context)) return;
  if (context.rank() == 0) check_writable(json);

  Json report = {{"operation", "dot"}, {"device", name_of(context.device())}};
  for (const std::int64_t count : counts) {
    for (const int spread : spreads)
      report["results"].push_back(measure(context, race, count, spread));
  }
  finish_table(context, report, json);
}

}  // namespace meshard::bench
