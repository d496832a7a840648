#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <random>
#include <vector>

#include "meshard/meshard.hpp"

// A random call, and a reference for it on one process that shares no code with the library.

namespace meshard::test {

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  all_gather,
  all_gather_v,
  gather,
  broadcast,
  scatter,
  all_to_all,
  all_to_all_v,
  exchange,
  count,
};

using Bytes = std::vector<std::uint8_t>;

// Both take a view on either device.
void put_bytes(const Bytes& bytes, View view);
testing::AssertionResult has_bytes(View view, const Bytes& expected);

/// The group's ranks on each node.
std::vector<std::vector<int>> nodes_of(const Context& context, const Group& group);

/// What all ranks of a group draw alike.
struct Trial {
  Trial(std::mt19937_64& random, int ranks, std::size_t longest, Kind of_kind);

  [[nodiscard]] bool reduces() const { return kind <= Kind::reduce_scatter_v; }
  [[nodiscard]] bool has_form_in_place() const;

  /// 0 for a view that the rank has no use for.
  [[nodiscard]] std::size_t input_count(int rank) const;
  [[nodiscard]] std::size_t output_count(int rank) const;

  /// Where the shorter view of a call in place starts in the longer.
  [[nodiscard]] std::size_t start_in_place(int rank) const;

  /// With `any_order`, the values are such that no order of the reduction rounds.
  [[nodiscard]] Bytes draw_values(std::mt19937_64& random, DType dtype, std::size_t count,
                                  bool any_order) const;

  /// `nodes` lists the ranks of each node, and `old` is the output before a call that accumulates.
  [[nodiscard]] Bytes expected(int rank, const std::vector<Bytes>& inputs,
                               const std::vector<std::vector<int>>& nodes, const Bytes& old) const;

  void call(const Group& group, View input, View output, const Stream& stream) const;

  friend std::ostream& operator<<(std::ostream& out, const Trial& trial);

  Kind kind;
  int size;
  int root;  ///< For an exchange, the distance to the receiver.
  DType from;
  DType to;
  Op op;
  bool accumulate;
  SumOrder order;
  /// By sender, then by receiver: the elements of a slice.
  std::vector<std::vector<std::size_t>> counts;

 private:
  void draw_counts(std::mt19937_64& random, std::size_t longest);
  [[nodiscard]] bool gathers() const;
  [[nodiscard]] bool scatters() const;
  [[nodiscard]] std::vector<std::size_t> counts_into(int rank) const;
  [[nodiscard]] Bytes reduced(const std::vector<Bytes>& terms,
                              const std::vector<std::vector<int>>& nodes, const Bytes& old) const;
};

}  // namespace meshard::test
