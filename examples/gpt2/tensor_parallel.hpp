#pragma once

#include <meshard/meshard.hpp>

#include <algorithm>
#include <optional>

#include "matrix.hpp"

namespace gpt2 {

inline bool has_axis(const meshard::Mesh& mesh, std::string_view name) {
  return std::ranges::count(mesh.axes(), name, &meshard::Axis::name) > 0;
}

/// The mesh's axis "tp", if it has one. Its ranks work on the same rows, each with some of the
/// MLP's hidden units.
class TensorParallel {
 public:
  explicit TensorParallel(const meshard::Mesh& mesh) {
    if (has_axis(mesh, "tp")) group_ = mesh.group("tp");
  }

  [[nodiscard]] int rank() const { return group_ ? group_->rank() : 0; }

  /// For a dimension that the ranks divide.
  [[nodiscard]] std::vector<meshard::Cut> cut() const {
    return group_ ? std::vector<meshard::Cut>{"tp"} : std::vector<meshard::Cut>{};
  }

  /// Adds up the ranks' dense matrices, in place.
  void sum(Matrix terms) const {
    const meshard::View all(terms.data, static_cast<std::size_t>(terms.rows) * terms.columns);
    if (group_) group_->all_reduce(all, all);
  }

 private:
  std::optional<meshard::Group> group_;
};

}  // namespace gpt2
