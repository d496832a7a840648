// Chooses a process grid.

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/mesh_shape.hpp"

namespace meshard {
namespace {

__extension__ using Wide = unsigned __int128;

/// Sizes for the first few axes.
struct PartialGrid {
  /// Less is better: the ranks without cells; then the cells at the cuts; then the cuts of the last
  /// dimension, whose faces are scattered in memory, of the one before, and so on.
  [[nodiscard]] auto cost() const { return std::tuple(-busy_ranks, surface, last_first); }

  std::int64_t busy_ranks = 1;
  Wide surface = 0;
  std::vector<int> last_first{};
};

/// With a size for the next axis, whose dimension has `length` of the tensor's `cells`.
PartialGrid extended(PartialGrid grid, int size, std::int64_t length, std::int64_t cells) {
  grid.last_first.insert(grid.last_first.begin(), size);
  if (cells == 0) return grid;
  const std::int64_t pieces = std::min<std::int64_t>(size, length);
  grid.busy_ranks *= pieces;
  grid.surface += static_cast<Wide>(pieces - 1) * (cells / length);
  return grid;
}

std::vector<int> divisors_of(int number) {
  std::vector<int> divisors;
  for (int small = 1; small <= number / small; ++small) {
    if (number % small != 0) continue;
    divisors.push_back(small);
    if (small != number / small) divisors.push_back(number / small);
  }
  return divisors;
}

/// For each divisor of `ranks`, the best grid of so many ranks, if there is one. The best grid
/// starts with the best for its first axes, so the search need not try every factorisation.
std::map<int, PartialGrid> best_grids(const std::vector<Axis>& axes, const Shape& shape,
                                      int ranks) {
  const std::int64_t cells = element_count(shape);
  const std::vector<int> sizes = divisors_of(ranks);
  std::map<int, PartialGrid> best = {{1, {}}};
  for (std::size_t dim = 0; dim < axes.size(); ++dim) {
    for (const auto& [used, start] : std::exchange(best, {})) {
      for (const int size : sizes) {
        if (ranks / used % size != 0 || (axes[dim].size != kRest && axes[dim].size != size))
          continue;
        const PartialGrid grid = extended(start, size, shape[dim], cells);
        PartialGrid& kept = best.try_emplace(used * size, grid).first->second;
        if (grid.cost() < kept.cost()) kept = grid;
      }
    }
  }
  return best;
}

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
  const std::map<int, PartialGrid> best = best_grids(axes, shape, ranks);
  if (!best.contains(ranks))
    detail::refuse("no grid {} has {}", detail::describe_axes(axes),
                   detail::counted(ranks, "rank"));
  for (std::size_t dim = 0; dim < axes.size(); ++dim)
    axes[dim].size = best.at(ranks).last_first[axes.size() - 1 - dim];
  return axes;
}

}  // namespace meshard
