#include "report.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <vector>

#include "bad_input.hpp"

namespace gpt2 {
namespace {

std::string mebibytes(double bytes) { return fmt::format("{:.1f} MiB", bytes / (1 << 20)); }
std::string mebibytes(std::size_t bytes) { return mebibytes(static_cast<double>(bytes)); }

std::string clock_time(double seconds) {
  const long whole = std::lround(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

/// The proportional set size, which divides each shared page among its sharers. Nothing is freed
/// while training, so this is also the peak.
double resident_bytes() {
  std::ifstream totals("/proc/self/smaps_rollup");
  for (std::string word; totals >> word;) {
    if (double kibibytes = 0; word == "Pss:" && totals >> kibibytes) return 1024 * kibibytes;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1024 * static_cast<double>(usage.ru_maxrss);
}

std::vector<double> from_all_ranks(const meshard::Group& group, double value) {
  std::vector<double> values(group.size());
  group.all_gather({&value, 1}, values);
  return values;
}

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

void Report::start(const std::string& origin, const meshard::Fsdp& fsdp, const std::string& data,
                   int steps_done) {
  std::int64_t parameters = 0;
  for (const meshard::Param& param : fsdp.params()) {
    parameters += meshard::element_count(param.shape());
  }
  from_all_ranks(context_.world(), 0);
  print(fmt::format("{}: {} parameters, ranks {}, nodes {}, batch {}, seq {}, {}", origin,
                    parameters, context_.size(), context_.node_count(), shape_.global_rows,
                    shape_.seq, options_.precision()));
  print("data: " + data);
  if (steps_done > 0) {
    print(fmt::format("resumed after step {}{}", steps_done,
                      steps_done < options_.steps ? "" : "; raise --steps to train on"));
  }
  steps_before_ = steps_done;
  waited_until_last_ = waited_before_ = context_.time_waited();
  started_ = last_step_ = Clock::now();
}

void Report::step(int step, double loss, double norm) {
  const Clock::time_point now = Clock::now();
  const double rate =
      static_cast<double>(shape_.global_tokens()) / Seconds(now - last_step_).count();
  const double left =
      Seconds(now - started_).count() / (step - steps_before_) * (options_.steps - step);
  last_step_ = now;
  waited_until_last_ = context_.time_waited();
  print(fmt::format("step {} loss {:.6f} grad_norm {:.6f} tokens/s {:.1f} left {}", step, loss,
                    norm, rate, clock_time(left)));
}

void Report::skipped(int step, double loss_scale) {
  last_step_ = Clock::now();
  print(fmt::format("skipped step {}, whose f16 gradients overflowed; the loss scale is now {}",
                    step, loss_scale));
}

void Report::preempted(int step, int signal) const {
  print(fmt::format("stopping after step {} on {}; go on with --resume", step,
                    signal == SIGTERM ? "SIGTERM" : "SIGUSR1"));
}

void Report::diverged(int step, double loss, double norm) const {
  bad_input(
      "training diverged at step {}, with loss {} and gradient norm {}; try a lower --lr, and "
      "check that the weights are finite{}",
      step, loss, norm,
      options_.param_dtype == meshard::DType::f16 ? ", or use bf16, since f16 overflows easily"
                                                  : "");
}

void Report::finish(const meshard::Fsdp& fsdp, std::size_t optimizer_bytes,
                    const std::optional<std::filesystem::path>& saved) const {
  if (saved) print("saved " + saved->string());
  const Seconds elapsed = last_step_ - started_;
  const Seconds waited = waited_until_last_ - waited_before_;
  const std::vector<double> resident = from_all_ranks(context_.world(), resident_bytes());
  const std::vector<double> waiting =
      from_all_ranks(context_.world(), elapsed > Seconds::zero() ? 100 * waited / elapsed : 0);

  const meshard::FsdpMemory memory = fsdp.memory();
  print(fmt::format("memory per rank: {} on average, {} at most (PSS)", mebibytes(mean(resident)),
                    mebibytes(*std::max_element(resident.begin(), resident.end()))));
  print(fmt::format(
      "  shards {}, their gradients {}, optimizer {}, gradients of passes {}, gathered {} {}",
      mebibytes(memory.shards), mebibytes(memory.shard_grads), mebibytes(optimizer_bytes),
      mebibytes(memory.pass_grads), mebibytes(memory.gathered),
      context_.gpu() ? "(on its GPU)" : "a node"));
  if (memory.node_shards + memory.staging > 0) {
    print(fmt::format("  node shards {}, staging {}, offloaded to the host {}",
                      mebibytes(memory.node_shards), mebibytes(memory.staging),
                      mebibytes(memory.offloaded)));
  }
  print(fmt::format("waiting for communication: {:.1f}% of {:.2f} s on average, {:.1f}% at most",
                    mean(waiting), elapsed.count(),
                    *std::max_element(waiting.begin(), waiting.end())));
}

void Report::print(const std::string& line) const {
  if (context_.rank() != 0) return;
  std::puts(line.c_str());
  std::fflush(stdout);
}

}  // namespace gpt2
