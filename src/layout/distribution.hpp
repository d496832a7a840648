#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layout/mesh_shape.hpp"
#include "meshard/layout.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// A tensor's shape and layout on the ranks of a mesh: who holds what. Axes go by their index, and
/// those of size 1, which change nothing, neither cut nor are partial.
class Distribution {
 public:
  /// One axis's cut of a dimension.
  struct Level {
    int axis = 0;
    /// Where each piece begins, after this cut and those before it, and where the last one ends.
    std::vector<std::int64_t> edges;

    friend bool operator==(const Level&, const Level&) = default;
  };

  /// `ranks` is by position. Refuses a layout that does not fit the mesh and the shape.
  Distribution(MeshShape mesh, std::vector<int> ranks, Shape shape, const Layout& layout);

  [[nodiscard]] const MeshShape& mesh() const { return mesh_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }

  /// With a full split, partial axes in the mesh's order, and no roles.
  [[nodiscard]] const Layout& layout() const { return layout_; }

  [[nodiscard]] const std::vector<Level>& levels(std::size_t dim) const { return levels_[dim]; }
  [[nodiscard]] std::optional<Op> partial(int axis) const { return partial_[axis]; }
  [[nodiscard]] bool cuts_by(int axis) const;
  [[nodiscard]] bool replicates(int axis) const { return !partial(axis) && !cuts_by(axis); }

  /// Nothing for a rank that is not in the mesh.
  [[nodiscard]] std::optional<int> position_of(int rank) const;

  /// Which of the dimension's pieces a position holds.
  [[nodiscard]] std::size_t piece_at(int position, std::size_t dim) const;

  /// Where each of the dimension's pieces begins, and where the last one ends.
  [[nodiscard]] std::vector<std::int64_t> edges_of(std::size_t dim) const;

  /// The position that differs from this one only in holding that piece of the dimension, or the
  /// piece with that index.
  [[nodiscard]] int with_piece(int position, std::size_t dim, std::size_t piece) const;
  [[nodiscard]] int with_index(int position, std::size_t dim, std::int64_t index) const;

  /// Whether the rank's coordinate is 0 along each axis that replicates.
  [[nodiscard]] bool is_in_first_replica(int rank) const;

  /// All its sizes are 0 for a rank that is not in the mesh.
  [[nodiscard]] Box box_of(int rank) const;
  [[nodiscard]] std::int64_t count_of(int rank) const;

  /// The most elements that any rank holds.
  [[nodiscard]] std::int64_t padded_count() const;

  /// Whether the rank holds the values of a tensor that is written whole. Of the terms of a sum,
  /// the first does, and the others are zero.
  [[nodiscard]] bool takes_values(int rank) const;

  [[nodiscard]] bool has_mesh_of(const Distribution& other) const {
    return mesh_.axes() == other.mesh_.axes() && ranks_ == other.ranks_;
  }

  /// Whether each rank holds the same box of both.
  [[nodiscard]] bool cuts_like(const Distribution& other) const {
    return shape_ == other.shape_ && has_mesh_of(other) && levels_ == other.levels_;
  }

  /// Narrows all ranks' boxes, by an axis that replicated.
  void cut_further(std::size_t dim, Level level) { levels_[dim].push_back(std::move(level)); }

  /// A line for each fact that the ranks must agree on.
  [[nodiscard]] std::string describe() const;

 private:
  void cut(std::size_t dim, const Cut& by);
  void mark_partial();

  MeshShape mesh_;
  std::vector<int> ranks_;
  std::vector<int> positions_;  ///< By rank, or -1.
  Shape shape_;
  Layout layout_;
  std::vector<std::vector<Level>> levels_;
  std::vector<std::optional<Op>> partial_;
};

}  // namespace meshard::detail
