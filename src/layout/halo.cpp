#include "layout/halo.hpp"

#include <algorithm>
#include <set>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

// A thin periodic dimension, as in a 3-D code that runs a 2-D problem, may be wrapped many times.
constexpr std::int64_t kWidthAlwaysAllowed = 16;

/// Cells along one dimension that one piece has, and that stand for consecutive elements of one
/// piece.
struct Segment {
  std::size_t other = 0;  ///< The piece at the other end.
  std::int64_t start = 0;
  std::int64_t source = 0;  ///< The index of the element that the first cell stands for.
  std::int64_t length = 0;
  bool is_ghost = false;
};

using Segments = std::vector<Segment>;

/// The cells of a piece that is not empty, in ascending order.
Segments segments_of(const std::vector<std::int64_t>& edges, std::size_t piece, std::int64_t width,
                     bool is_periodic) {
  const std::int64_t extent = edges.back();
  Segments segments;
  const auto add_ghosts = [&](std::int64_t start, std::int64_t end) {
    if (!is_periodic) {
      start = std::max<std::int64_t>(start, 0);
      end = std::min(end, extent);
    }
    while (start < end) {
      const std::int64_t source = ((start % extent) + extent) % extent;
      const auto after = std::ranges::upper_bound(edges, source);
      const std::int64_t length = std::min(end - start, *after - source);
      segments.push_back(
          {static_cast<std::size_t>(after - edges.begin() - 1), start, source, length, true});
      start += length;
    }
  };
  add_ghosts(edges[piece] - width, edges[piece]);
  segments.push_back({piece, edges[piece], edges[piece], edges[piece + 1] - edges[piece], false});
  add_ghosts(edges[piece + 1], edges[piece + 1] + width);
  return segments;
}

/// Calls body(Box, rank) for each combination of a segment of every dimension that is a box of
/// ghost cells. Segments come in their order, with the last dimension fastest.
template <class Body>
void for_each_box(const Distribution& distribution, int position,
                  const std::vector<Segments>& segments, bool corners,
                  std::int64_t Segment::* offset, const Body& body) {
  const std::size_t dims = segments.size();
  Box box{.offset = Shape(dims), .shape = Shape(dims)};
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tensor has dimensions.
  const auto visit = [&](const auto& again, std::size_t dim, int at, int ghost_dims) -> void {
    if (dim == dims) {
      if (ghost_dims > 0) body(box, distribution.ranks()[at]);
      return;
    }
    for (const Segment& segment : segments[dim]) {
      if (segment.is_ghost && ghost_dims > 0 && !corners) continue;
      box.offset[dim] = segment.*offset;
      box.shape[dim] = segment.length;
      again(again, dim + 1, distribution.with_piece(at, dim, segment.other),
            ghost_dims + (segment.is_ghost ? 1 : 0));
    }
  };
  visit(visit, 0, position, 0);
}

template <class T>
std::vector<T> for_each_dimension(const std::vector<T>& list, std::size_t dims,
                                  std::string_view what) {
  if (list.size() == dims) return list;
  if (list.size() > 1) {
    refuse("the ghost cells have {}, but the tensor has {}; give one for each, or one for all",
           counted(list.size(), what), counted(dims, "dimension"));
  }
  return std::vector<T>(dims, list.empty() ? T{} : list[0]);
}

}  // namespace

Ghosts resolve_ghosts(const Ghosts& given, const Shape& shape) {
  if (given.width.empty() && (!given.periodic.empty() || given.corners))
    refuse("the ghost cells are periodic or have corners, but have no width");
  Ghosts ghosts{.width = for_each_dimension(given.width, shape.size(), "width"),
                .periodic = for_each_dimension(given.periodic, shape.size(), "periodic flag"),
                .corners = given.corners};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::int64_t most = std::max(shape[dim], kWidthAlwaysAllowed);
    if (ghosts.width[dim] < 0 || ghosts.width[dim] > most) {
      refuse("the ghost width of dimension {} is {}, but with {} there it must lie from 0 to {}",
             dim, ghosts.width[dim], counted(shape[dim], "cell"), most);
    }
  }
  static_cast<void>(element_count(with_ghosts(shape, ghosts)));
  return ghosts;
}

std::string describe_ghosts(const Ghosts& ghosts) {
  if (std::ranges::all_of(ghosts.width, [](std::int64_t width) { return width == 0; }))
    return "no ghost cells";
  return fmt::format("ghost cells [{}], periodic [{}], {} corners", join(ghosts.width),
                     join(std::vector<int>(ghosts.periodic.begin(), ghosts.periodic.end())),
                     ghosts.corners ? "with" : "without");
}

Shape with_ghosts(Shape part, const Ghosts& ghosts) {
  if (std::ranges::count(part, 0) > 0) return part;
  for (std::size_t dim = 0; dim < part.size(); ++dim) part[dim] += 2 * ghosts.width[dim];
  return part;
}

std::map<int, HaloBoxes> halo_of(const Distribution& distribution, const Ghosts& ghosts, int rank) {
  std::map<int, HaloBoxes> halo;
  const std::optional position = distribution.position_of(rank);
  if (!position || distribution.count_of(rank) == 0) return halo;
  const std::size_t dims = distribution.shape().size();
  std::vector<Segments> incoming(dims);
  std::vector<Segments> outgoing(dims);
  for (std::size_t dim = 0; dim < dims; ++dim) {
    const std::vector edges = distribution.edges_of(dim);
    const std::size_t own = distribution.piece_at(*position, dim);
    incoming[dim] = segments_of(edges, own, ghosts.width[dim], ghosts.periodic[dim]);
    // Widths are equal on both sides, so the pieces that need this one are those that it needs.
    std::set<std::size_t> others;
    for (const Segment& segment : incoming[dim]) others.insert(segment.other);
    for (const std::size_t other : others) {
      for (Segment segment : segments_of(edges, other, ghosts.width[dim], ghosts.periodic[dim])) {
        if (std::exchange(segment.other, other) == own) outgoing[dim].push_back(segment);
      }
    }
  }
  for_each_box(distribution, *position, incoming, ghosts.corners, &Segment::start,
               [&](const Box& box, int other) { halo[other].ghosts.push_back(box); });
  for_each_box(distribution, *position, outgoing, ghosts.corners, &Segment::source,
               [&](const Box& box, int other) { halo[other].owned.push_back(box); });
  return halo;
}

}  // namespace meshard::detail
