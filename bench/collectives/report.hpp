#pragma once

#include <optional>

#include "../facts.hpp"
#include "job.hpp"

namespace meshard::bench {

struct Timing {
  double microseconds = 0;
  std::size_t wrong = 0;  ///< Elements, of all calls and ranks.
};

struct Result {
  Timing ours{};
  std::optional<Timing> in_place{};
  std::optional<Timing> peer{};
  bool compares_in_place = false;  ///< Whether the peer has raced `in_place`, and not `ours`.
};

/// Rank 0 prints nccl-tests' table, and writes the JSON file at the end.
class Report {
 public:
  /// Throws if the file cannot be written, and leaves it as it is.
  Report(const Context& context, const Options& options, const std::string& peer_version);

  void add(const Job& job, const Result& result);

  /// Throws if any result was wrong.
  void finish() const;

 private:
  void print_heading(const Context& context) const;

  const Options& options_;
  bool speaks_;
  Json json_;
  std::size_t wrong_ = 0;
  std::size_t peer_wrong_ = 0;
  std::vector<double> bus_bandwidths_;
  std::vector<double> log_speedups_;
};

}  // namespace meshard::bench
