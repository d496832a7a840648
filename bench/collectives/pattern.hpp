#pragma once

#include <map>
#include <vector>

#include "job.hpp"

namespace meshard::bench {

/// Inputs whose results are known exactly, in any order of summation. Each rank's input repeats a
/// table of its own, from a place that changes with every call, so a stale result is a wrong one.
class Pattern {
 public:
  Pattern(const Options& options, int rank, int size);

  void fill(View input, std::size_t turn);

  /// The number of wrong elements.
  std::size_t check(const Job& job, ConstView output, std::size_t turn);

 private:
  using Table = std::vector<std::byte>;

  [[nodiscard]] int value(int rank, std::size_t index) const;
  [[nodiscard]] double reduced(std::size_t index) const;
  [[nodiscard]] Table table_of(int rank, DType dtype) const;

  const Options& options_;
  int size_;
  int terms_;  ///< The ranks whose inputs this rank's reduction takes.
  Table own_;
  std::map<int, Table> expected_;  ///< By Job::Source::rank.
  std::vector<std::byte> on_host_;
};

}  // namespace meshard::bench
