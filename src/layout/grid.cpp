// Chooses a process grid.

#include <algorithm>
#include <optional>
#include <tuple>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/mesh_shape.hpp"

namespace meshard {
namespace {

__extension__ using Wide = unsigned __int128;

/// Less is better: the ranks without cells; then the cells at the cuts; then the cuts of the last
/// dimension, whose faces are scattered in memory, of the one before, and so on.
using Cost = std::tuple<std::int64_t, Wide, std::vector<int>>;

Cost cost_of(const std::vector<int>& sizes, const Shape& shape, int ranks) {
  const auto cells = static_cast<Wide>(element_count(shape));
  std::int64_t busy = 1;
  Wide surface = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::int64_t pieces = std::min<std::int64_t>(sizes[dim], shape[dim]);
    busy *= pieces;
    if (pieces > 0) surface += (pieces - 1) * (cells / shape[dim]);
  }
  return {ranks - busy, surface, {sizes.rbegin(), sizes.rend()}};
}

struct Search {
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tensor has dimensions.
  void from(std::size_t dim, int left) {
    if (dim == axes.size()) {
      if (left != 1) return;
      Cost cost = cost_of(sizes, shape, ranks);
      if (!best || cost < *best) best = std::move(cost);
      return;
    }
    const auto take = [&](int size) {  // NOLINT(misc-no-recursion)
      sizes[dim] = size;
      if (axes[dim].size == kRest || axes[dim].size == size) from(dim + 1, left / size);
    };
    if (dim + 1 == axes.size()) {
      take(left);
      return;
    }
    for (int size = 1; size <= left / size; ++size) {
      if (left % size != 0) continue;
      take(size);
      if (size != left / size) take(left / size);
    }
  }

  const std::vector<Axis>& axes;
  const Shape& shape;
  int ranks;
  std::vector<int> sizes = std::vector<int>(axes.size());
  std::optional<Cost> best{};
};

}  // namespace

std::vector<Axis> choose_grid(std::vector<Axis> axes, const Shape& shape, int ranks) {
  static_cast<void>(element_count(shape));
  if (axes.empty() || axes.size() != shape.size() || shape.size() > detail::kMostDimensions) {
    detail::refuse(
        "a grid needs one axis for each of 1 to {} dimensions, but the axes are \"{}\" and the "
        "shape is [{}]",
        detail::kMostDimensions, detail::describe_axes(axes), detail::join(shape));
  }
  constexpr int kMostRanks = 1 << 24;
  if (ranks < 1 || ranks > kMostRanks)
    detail::refuse("a grid has from 1 to {} ranks, and not {}", kMostRanks, ranks);
  Search search{axes, shape, ranks};
  search.from(0, ranks);
  if (!search.best)
    detail::refuse("no grid {} has {}", detail::describe_axes(axes),
                   detail::counted(ranks, "rank"));
  for (std::size_t dim = 0; dim < axes.size(); ++dim)
    axes[dim].size = std::get<2>(*search.best)[axes.size() - 1 - dim];
  return axes;
}

}  // namespace meshard
