#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "layout/exchange.hpp"

// A tile is a box that is not empty, with all the ranks that hold it.

namespace meshard::detail {

/// By dimension: which of its pieces that are not empty.
using Tile = std::array<int, kMostDimensions>;

/// The tiles from `first` on, `count` of them in each dimension. They are numbered row-major.
struct TileRange {
  Tile first{};
  Tile count{};
  std::size_t dims = 0;

  [[nodiscard]] int size() const {
    int all = 1;
    for (std::size_t dim = 0; dim < dims; ++dim) all *= count[dim];
    return all;
  }

  [[nodiscard]] Tile at(int number) const {
    Tile tile{};
    for (std::size_t dim = dims; dim-- > 0; number /= count[dim]) {
      tile[dim] = first[dim] + (number % count[dim]);
    }
    return tile;
  }

  [[nodiscard]] std::optional<int> number_of(const Tile& tile) const {
    int number = 0;
    for (std::size_t dim = 0; dim < dims; ++dim) {
      if (tile[dim] < first[dim] || tile[dim] >= first[dim] + count[dim]) return std::nullopt;
      number = (number * count[dim]) + tile[dim] - first[dim];
    }
    return number;
  }
};

/// One party's tiles and their holders.
class Tiling {
 public:
  struct Seat {
    Tile tile{};
    int copy = 0;
    int term = 0;
  };

  explicit Tiling(const Party& party)
      : party_(party),
        mesh_(party.distribution.mesh()),
        copies_(offsets_along(party.copy_axes)),
        terms_(offsets_along(party.term_axes)) {
    for (std::size_t dim = 0; dim < party.distribution.shape().size(); ++dim) list_pieces(dim);
  }

  [[nodiscard]] int copies() const { return static_cast<int>(copies_.size()); }
  [[nodiscard]] int terms() const { return static_cast<int>(terms_.size()); }

  /// For each piece of this tiling, records which pieces of `other` it overlaps.
  void meet(const Tiling& other) {
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      const std::vector<Piece>& theirs = other.pieces_[dim];
      int first = 0;
      for (Piece& piece : pieces_[dim]) {
        while (theirs[first].end <= piece.begin) ++first;
        piece.first_met = first;
        while (theirs[first].end < piece.end) ++first;
        piece.met = first + 1 - piece.first_met;
      }
    }
  }

  [[nodiscard]] TileRange met_by(const Tile& tile) const {
    TileRange range{.dims = pieces_.size()};
    for (std::size_t dim = 0; dim < range.dims; ++dim) {
      range.first[dim] = pieces_[dim][tile[dim]].first_met;
      range.count[dim] = pieces_[dim][tile[dim]].met;
    }
    return range;
  }

  [[nodiscard]] int number_of(const Tile& tile) const {
    std::size_t number = 0;
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      number = (number * pieces_[dim].size()) + tile[dim];
    }
    return static_cast<int>(number);
  }

  [[nodiscard]] Box shared_with(const Tile& tile, const Tiling& other, const Tile& theirs) const {
    Box box{.offset = Shape(pieces_.size()), .shape = Shape(pieces_.size())};
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      const Piece& first = pieces_[dim][tile[dim]];
      const Piece& second = other.pieces_[dim][theirs[dim]];
      box.offset[dim] = std::max(first.begin, second.begin);
      box.shape[dim] = std::min(first.end, second.end) - box.offset[dim];
    }
    return box;
  }

  [[nodiscard]] int rank_at(const Seat& seat) const {
    int position = party_.base + copies_[seat.copy] + terms_[seat.term];
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      position += pieces_[dim][seat.tile[dim]].offset;
    }
    return party_.distribution.ranks()[position];
  }

  /// Nothing for a rank that holds nothing.
  [[nodiscard]] std::optional<Seat> seat_of(int rank) const {
    const std::optional position = party_.distribution.position_of(rank);
    if (!position) return std::nullopt;
    Seat seat{.copy = index_along(party_.copy_axes, *position),
              .term = index_along(party_.term_axes, *position)};
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      seat.tile[dim] = index_of_piece_[dim][party_.distribution.piece_at(*position, dim)];
      if (seat.tile[dim] < 0) return std::nullopt;
    }
    return seat;
  }

 private:
  struct Piece {
    std::int64_t begin = 0;
    std::int64_t end = 0;
    int offset = 0;  ///< What it adds to a position.
    int first_met = 0;
    int met = 0;
  };

  /// What each combination of coordinates adds to a position, row-major.
  [[nodiscard]] std::vector<int> offsets_along(const std::vector<int>& axes) const {
    std::vector<int> offsets = {0};
    for (const int axis : axes) {
      std::vector<int> more;
      for (const int before : offsets) {
        for (int at = 0; at < mesh_.size(axis); ++at)
          more.push_back(before + (at * mesh_.stride(axis)));
      }
      offsets = std::move(more);
    }
    return offsets;
  }

  [[nodiscard]] int index_along(const std::vector<int>& axes, int position) const {
    int index = 0;
    for (const int axis : axes)
      index = (index * mesh_.size(axis)) + mesh_.coordinate(position, axis);
    return index;
  }

  void list_pieces(std::size_t dim) {
    std::vector<int> axes;
    std::vector<std::int64_t> edges = {0, party_.distribution.shape()[dim]};
    for (const Distribution::Level& level : party_.distribution.levels(dim)) {
      axes.push_back(level.axis);
      edges = level.edges;
    }
    const std::vector<int> offsets = offsets_along(axes);
    std::vector<Piece>& pieces = pieces_.emplace_back();
    std::vector<int>& indices = index_of_piece_.emplace_back(offsets.size(), -1);
    for (std::size_t piece = 0; piece < offsets.size(); ++piece) {
      if (edges[piece] == edges[piece + 1]) continue;
      indices[piece] = static_cast<int>(pieces.size());
      pieces.push_back({.begin = edges[piece], .end = edges[piece + 1], .offset = offsets[piece]});
    }
  }

  const Party& party_;
  const MeshShape& mesh_;
  std::vector<int> copies_;
  std::vector<int> terms_;
  std::vector<std::vector<Piece>> pieces_;
  std::vector<std::vector<int>> index_of_piece_;  ///< -1 for an empty one.
};

}  // namespace meshard::detail
