#include "report.hpp"

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::bench {
namespace {

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

Report::Report(const Context& context, const Options& options, const std::string& peer_version)
    : options_(options), speaks_(context.rank() == 0) {
  if (!speaks_) return;
  check_writable(options.json);
  json_ = {{"operation", options.operation()},
           {"dtype", name_of(options.dtype)},
           {"out_dtype", name_of(options.out_dtype)},
           {"op", reduces(options.collective) ? name_of(options.op) : "none"},
           {"buffers", options.library_buffers ? "library" : "user"},
           {"device", name_of(context.device())},
           {"iterations", options.iterations},
           {"back_to_back", options.back_to_back},
           {"host_time", options.host_time}};
  json_.update(describe_run(context));
  json_["results"] = Json::array();
  if (!peer_version.empty()) json_["versions"][options.compare] = peer_version;
  print_heading(context);
}

void Report::print_heading(const Context& context) const {
  fmt::print("# {} from {} to {}, {} buffers on the {}, {} on {}\n", options_.operation(),
             name_of(options_.dtype), name_of(options_.out_dtype),
             options_.library_buffers ? "library" : "user", context.gpu() ? "GPU" : "host",
             detail::counted(context.size(), "rank"),
             detail::counted(context.node_count(), "node"));
  print_run(json_);
  const std::string calls = detail::counted(options_.iterations, "call");
  if (options_.host_time)
    fmt::print("# Only the host's part is timed: what it takes to enqueue.\n");
  fmt::print("# A time is the slowest rank's, and the median of {}.\n#\n",
             options_.back_to_back
                 ? fmt::format("{} runs, each the mean of {} back to back", kRunsBackToBack, calls)
                 : calls);
  const bool compares = !options_.compare.empty();
  const auto row = [&](const std::array<std::string_view, 5>& left,
                       const std::array<std::string_view, 4>& side, std::string_view peer,
                       std::string_view ratio) {
    const std::string timing =
        fmt::format("{:>10} {:>8} {:>8} {:>6}", side[0], side[1], side[2], side[3]);
    fmt::print("#{:>11} {:>12} {:>8} {:>6} {:>5} {} {}{}\n", left[0], left[1], left[2], left[3],
               left[4], timing, timing, compares ? fmt::format(" {:>10} {:>8}", peer, ratio) : "");
  };
  fmt::print("#{:47}{:^35} {:^35}{}\n", "", "out-of-place", "in-place",
             compares ? fmt::format(" {:>10}", options_.compare) : "");
  row({"size", "count", "type", "redop", "root"}, {"time", "algbw", "busbw", "#wrong"}, "time",
      "speedup");
  row({"(B)", "(elements)", "", "", ""}, {"(us)", "(GB/s)", "(GB/s)", ""}, "(us)", "");
}

void Report::add(const Job& job, const Result& result) {
  const auto algorithm_bandwidth = [&](const Timing& timing) {
    return static_cast<double>(job.bytes) / timing.microseconds / 1e3;
  };
  const auto columns = [&](const std::optional<Timing>& timing) {
    if (!timing) return fmt::format("{0:>10} {0:>8} {0:>8} {0:>6}", "N/A");
    return fmt::format("{:>10.2f} {:>8.2f} {:>8.2f} {:>6}", timing->microseconds,
                       algorithm_bandwidth(*timing),
                       algorithm_bandwidth(*timing) * job.bus_factor(), timing->wrong);
  };
  const auto time_of = [](const std::optional<Timing>& timing) {
    return timing ? Json(timing->microseconds) : Json();
  };
  const std::size_t wrong = result.ours.wrong + result.in_place.value_or(Timing()).wrong;
  wrong_ += wrong;
  peer_wrong_ += result.peer.value_or(Timing()).wrong;
  if (!speaks_) return;

  bus_bandwidths_.push_back(algorithm_bandwidth(result.ours) * job.bus_factor());
  std::string compared = options_.compare.empty() ? "" : fmt::format(" {0:>10} {0:>8}", "N/A");
  Json speedup_entry;
  if (result.peer) {
    const Timing rival =
        result.compares_in_place ? result.in_place.value_or(result.ours) : result.ours;
    const double speedup = result.peer->microseconds / rival.microseconds;
    speedup_entry = speedup;
    log_speedups_.push_back(std::log(speedup));
    compared = fmt::format(" {:>10.2f} {:>8.2f}", result.peer->microseconds, speedup);
  }
  fmt::print("{:>12} {:>12} {:>8} {:>6} {:>5} {} {}{}\n", job.bytes, job.slice,
             name_of(options_.dtype), json_["op"].get<std::string>(),
             job.has_root() ? options_.root : -1, columns(result.ours), columns(result.in_place),
             compared);
  std::fflush(stdout);
  Json entry = {{"bytes", job.bytes},
                {"time_us", result.ours.microseconds},
                {"algbw", algorithm_bandwidth(result.ours)},
                {"busbw", bus_bandwidths_.back()},
                {"wrong", wrong},
                {"in_place_time_us", time_of(result.in_place)},
                {"mpi_time_us", nullptr},
                {"speedup", speedup_entry}};
  if (!options_.compare.empty()) entry[options_.compare + "_time_us"] = time_of(result.peer);
  json_["results"].push_back(entry);
}

void Report::finish() const {
  if (speaks_) {
    fmt::print("# Out of bounds values : {} {}\n# Avg bus bandwidth    : {:.4f}\n", wrong_,
               wrong_ == 0 ? "OK" : "FAILED", mean(bus_bandwidths_));
    if (!log_speedups_.empty()) {
      fmt::print("# Speedup, geometric mean : {:.2f}\n", std::exp(mean(log_speedups_)));
    }
    write_json(json_, options_.json);
  }
  if (wrong_ + peer_wrong_ > 0) {
    detail::fail(ErrorCode::mismatch, "{} of meshard's results were wrong, and {} of the peer's",
                 wrong_, peer_wrong_);
  }
}

}  // namespace meshard::bench
