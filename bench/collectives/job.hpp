#pragma once

#include <vector>

#include "options.hpp"

namespace meshard::bench {

/// One operation at one size, as one rank sees it.
struct Job {
  /// `wanted_bytes` is rounded down to whole slices.
  Job(const Options& all_options, std::size_t wanted_bytes, int own_rank, int ranks);

  /// A run of the output, and the elements of a rank's input that it must hold.
  struct Source {
    std::size_t in_output;
    std::size_t count;
    int rank;  ///< kNobody for the reduction of all ranks, or in a scan of those that count.
    std::size_t in_input;
  };

  [[nodiscard]] std::vector<Source> sources() const;

  /// nccl-tests' factor from the algorithm's bandwidth to the bus's.
  [[nodiscard]] double bus_factor() const;

  [[nodiscard]] bool has_root() const;
  [[nodiscard]] bool has_form_in_place() const;

  /// For a call in place: where the shorter view starts in the longer.
  [[nodiscard]] std::size_t own_start() const;

  /// Whether all ranks pass the same slices, as symmetric buffers need. Rooted and uneven calls
  /// do not.
  [[nodiscard]] bool is_symmetric() const;

  void run(const Group& group, ConstView input, View output, const Stream& stream = {}) const;

  const Options& options;
  Collective collective;
  int rank;
  int size;
  std::size_t whole = 0;  ///< Elements, as the size counts them.
  std::size_t bytes = 0;
  std::size_t slice = 0;  ///< The same as `whole` for an operation without slices.
  std::size_t input_count = 0;
  std::size_t output_count = 0;
  /// By rank. An all_to_all_v sends and receives the same counts.
  std::vector<std::size_t> counts;
  /// Of the tile that a redistribution moves between two ranks: a slice, about square.
  std::size_t tile_rows = 1;
  std::size_t tile_columns = 0;
  int to = kNobody;
  int from = kNobody;

 private:
  void find_partners();
  [[nodiscard]] std::vector<std::size_t> counts_at(int holder) const;
};

}  // namespace meshard::bench
