#pragma once

#include <meshard/meshard.hpp>

#include <chrono>
#include <string>

#include "batch.hpp"
#include "options.hpp"

namespace gpt2 {

/// All that the trainer prints. Every rank calls it, and rank 0 writes.
class Report {
 public:
  Report(const meshard::Context& context, const Options& options, BatchShape shape)
      : context_(context), options_(options), shape_(shape) {}

  /// Collective. Starts the clock when all ranks are ready.
  void start(const std::string& origin, const meshard::Fsdp& fsdp, const std::string& data,
             int steps_done);

  void step(int step, double loss, double norm);
  void skipped(int step, double loss_scale);
  void preempted(int step, int signal) const;
  [[noreturn]] void diverged(int step, double loss, double norm) const;

  /// Collective.
  void finish(const meshard::Fsdp& fsdp, std::size_t optimizer_bytes,
              const std::optional<std::filesystem::path>& saved) const;

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  void print(const std::string& line) const;

  const meshard::Context& context_;
  const Options& options_;
  BatchShape shape_;
  int steps_before_ = 0;
  Clock::time_point started_;
  Clock::time_point last_step_;
  Seconds waited_before_{};
  Seconds waited_until_last_{};
};

}  // namespace gpt2
