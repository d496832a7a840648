// meshard-bench gradients: FSDP's reduce-scatter from bf16 into f32, beside the peer's two choices.
// Those are f32, which moves twice the bytes, and bf16, which rounds after each addition.

#include "gradients.hpp"

#include <cmath>
#include <deque>
#include <random>

#include "../collectives/peer.hpp"
#include "../facts.hpp"
#include "../flags.hpp"
#include "core/deadline.hpp"
#include "tools/flag_values.hpp"

namespace meshard::bench {
namespace {

// A rank's gradients repeat after so many. A prime shares no factor with any slice or piece.
constexpr std::size_t kPeriod = 8191;

/// Normally distributed, and exact in bf16, so that all contestants add the same numbers.
std::vector<float> gradients_of(int rank) {
  std::mt19937_64 random(rank);
  std::normal_distribution<float> normal;
  std::vector<float> values(kPeriod);
  for (float& value : values) value = normal(random);
  std::vector<BFloat16> rounded(kPeriod);
  cast(values, rounded);
  cast(rounded, values);
  return values;
}

/// One way to add up the gradients.
struct Way {
  std::string name;
  DType added_in;
  View input;
  View output;
  std::function<void(ConstView, View)> run;
  std::vector<double> microseconds{};
};

class GradientRace {
 public:
  GradientRace(const Context& context, int calls)
      : context_(context),
        world_(context.world()),
        calls_(calls),
        stream_(context.gpu() ? context.make_stream("bench") : Stream()),
        peer_(context.gpu() ? make_nccl_peer(context, stream_) : make_mpi_peer()),
        own_(gradients_of(context.rank())),
        exact_(own_.begin(), own_.end()) {
    MPI_Allreduce(MPI_IN_PLACE, exact_.data(), kPeriod, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  }

  [[nodiscard]] std::string peer_name() const { return context_.gpu() ? "nccl" : "mpi"; }
  [[nodiscard]] std::string peer_version() const { return peer_->version(); }

  /// `bytes` are those of one rank's bf16 gradients.
  Json measure(std::size_t bytes) {
    const std::size_t slice = bytes / size_of(DType::bf16) / world_.size();
    const std::size_t count = slice * world_.size();
    if (slice == 0) detail::refuse("{} bytes do not give each rank an element; raise -b", bytes);
    // As in FSDP, the gradients lie in a symmetric buffer.
    const Buffer gradients = world_.allocate(count, DType::bf16, {.symmetric = true});
    const Buffer sums = context_.allocate(slice, DType::f32);
    std::vector<Way> ways = {{"meshard", DType::f32, gradients, sums, [&](ConstView in, View out) {
                                world_.reduce_scatter(in, out, {.stream = stream_});
                              }}};
    std::deque<Options> options;
    std::deque<PeerBuffer> buffers;
    for (const DType dtype : {DType::f32, DType::bf16}) {
      if (dtype == DType::bf16 && !peer_->adds_sixteen_bits()) continue;
      options.push_back(
          {.collective = Collective::reduce_scatter, .dtype = dtype, .out_dtype = dtype});
      const Job job(options.back(), count * size_of(dtype), world_.rank(), world_.size());
      if (!peer_->prepare(job)) continue;
      ways.push_back({fmt::format("{} {}", peer_name(), name_of(dtype)), dtype,
                      buffers.emplace_back(context_, *peer_, count, dtype, true).view(),
                      buffers.emplace_back(context_, *peer_, slice, dtype, true).view(),
                      [this, job](ConstView in, View out) { peer_->run(job, in, out); }});
    }
    for (const Way& way : ways) fill(way.input);
    // The first run warms up.
    for (int run = 0; run <= kRunsBackToBack; ++run) {
      for (Way& way : ways) {
        const double taken = microseconds_of(way);
        if (run > 0) way.microseconds.push_back(taken);
      }
    }
    Json row = {{"bytes", count * size_of(DType::bf16)}};
    for (const Way& way : ways) {
      const double time = median_of(way.microseconds);
      row["ways"].push_back({{"name", way.name},
                             {"time_us", time},
                             {"over_meshard", time / median_of(ways[0].microseconds)},
                             {"error", checked_error(way)}});
    }
    return row;
  }

 private:
  void fill(View input) const {
    std::vector<std::byte> bytes(input.bytes());
    const View on_host(bytes.data(), input.count(), input.dtype());
    for (std::size_t done = 0; done < input.count(); done += kPeriod) {
      const View run = detail::clamp(on_host, done, kPeriod);
      cast(ConstView(own_).slice(0, run.count()), run);
    }
    cast(on_host, input);
  }

  /// The slowest rank's mean time for calls in a row.
  [[nodiscard]] double microseconds_of(const Way& way) const {
    MPI_Barrier(MPI_COMM_WORLD);
    const detail::Clock::time_point start = detail::Clock::now();
    for (int call = 0; call < calls_; ++call) way.run(way.input, way.output);
    if (stream_) stream_.synchronize();
    double taken = 1e6 * detail::Seconds(detail::Clock::now() - start).count() / calls_;
    MPI_Allreduce(MPI_IN_PLACE, &taken, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return taken;
  }

  /// The 2-norm of the error over that of the exact sums. Throws if rounding cannot explain it.
  [[nodiscard]] double checked_error(const Way& way) const {
    std::vector<std::byte> bytes(way.output.bytes());
    const View on_host(bytes.data(), way.output.count(), way.output.dtype());
    std::vector<float> sums(on_host.count());
    cast(way.output, on_host);
    cast(on_host, sums);
    std::array<double, 2> squares{};
    for (std::size_t index = 0; index < sums.size(); ++index) {
      const double exact = exact_[((world_.rank() * sums.size()) + index) % kPeriod];
      squares[0] += (sums[index] - exact) * (sums[index] - exact);
      squares[1] += exact * exact;
    }
    MPI_Allreduce(MPI_IN_PLACE, squares.data(), 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    const double error = std::sqrt(squares[0] / squares[1]);
    const double rounding = way.added_in == DType::f32 ? 0x1p-24 : 0x1p-8;
    if (!(error <= rounding * world_.size()))
      detail::fail(ErrorCode::mismatch, "the sums of {} are wrong by {:.1e}", way.name, error);
    return error;
  }

  const Context& context_;
  Group world_;
  int calls_;
  Stream stream_;  ///< None on the host, where calls block.
  std::unique_ptr<Peer> peer_;
  std::vector<float> own_;
  std::vector<double> exact_;
};

void print_gradients(const Json& report) {
  print_run(report);
  fmt::print(
      "# A reduce-scatter of bf16 gradients. meshard adds them into f32. The peer gets them in "
      "the\n"
      "# dtype that it adds in, and is not charged for a cast. A time is the slowest rank's, and "
      "the\n"
      "# median of {} runs. An error is the 2-norm of the difference from the exact sums, over "
      "theirs.\n",
      kRunsBackToBack);
  fmt::print("{:>12}  {:12}{:>12}{:>14}{:>10}\n", "bf16 bytes", "", "us", "over meshard", "error");
  for (const Json& row : report["results"]) {
    for (const Json& way : row["ways"]) {
      fmt::print("{:12}  {:12}{:12.1f}{:14.2f}{:10.1e}\n", row["bytes"].get<std::size_t>(),
                 way["name"].get<std::string>(), way["time_us"].get<double>(),
                 way["over_meshard"].get<double>(), way["error"].get<double>());
    }
  }
}

}  // namespace

void run_gradients_bench(const Context& context, int argc, char** argv) {
  std::string first = "4M";
  std::string last = "400M";
  std::string calls = "20";
  std::string json;
  CLI::App app(
      "Times the reduce-scatter of bf16 gradients beside NCCL or MPI, with each one's error.",
      "meshard-bench gradients");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("-b,--minbytes", first, "The first size of a rank's gradients [4M]");
  app.add_option("-e,--maxbytes", last, "The most; each size is ten times the one before [400M]");
  app.add_option("-n,--iters", calls, "Calls in a row [20]");
  app.add_option("--device", "Where the gradients lie [host]")
      ->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--json", json, "Also write the results to this file");
  if (!parse_flags(app, argc, argv, context)) return;
  const std::size_t least = detail::parse_bytes("-b", first);
  const std::size_t most = detail::parse_bytes("-e", last);
  if (least > most) detail::refuse("-b is {} bytes, which is more than the {} of -e", least, most);
  const int count = detail::parse_whole("-n", calls, 1);
  if (context.rank() == 0) check_writable(json);
  // The others would wait in MPI, and not hear of a file that rank 0 cannot write.
  context.world().barrier();

  Json report = {
      {"operation", "gradients"}, {"device", name_of(context.device())}, {"iterations", count}};
  GradientRace race(context, count);
  for (std::size_t bytes = least; bytes <= most; bytes *= 10)
    report["results"].push_back(race.measure(bytes));
  report.update(describe_run(context));
  report["versions"][race.peer_name()] = race.peer_version();
  if (context.rank() != 0) return;
  print_gradients(report);
  write_json(report, json);
}

}  // namespace meshard::bench
