#include "support/spread.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <set>

namespace meshard::test {
namespace {

int size_along(const Grid& grid, const std::string& axis) {
  return std::ranges::find(grid.axes, axis, &Axis::name)->size;
}

/// Cuts each piece between the edges into `parts`.
std::vector<std::int64_t> edges_after(const std::vector<std::int64_t>& edges, const Cut& cut,
                                      int parts) {
  std::vector<std::int64_t> after = {0};
  for (std::size_t piece = 0; piece + 1 < edges.size(); ++piece) {
    const auto length = static_cast<std::int64_t>(
        std::ceil(static_cast<double>(edges[piece + 1] - edges[piece]) / parts));
    for (int part = 1; part < parts; ++part) {
      if (cut.is_balanced) {
        // Each part takes its share of what is left, rounded up.
        const int left = parts - part + 1;
        after.push_back(after.back() + ((edges[piece + 1] - after.back() + left - 1) / left));
        continue;
      }
      after.push_back(cut.points.empty()
                          ? std::min(edges[piece] + (part * length), edges[piece + 1])
                          : cut.points[(piece * (parts - 1)) + part - 1]);
    }
    after.push_back(edges[piece + 1]);
  }
  return after;
}

std::vector<std::int64_t> edges_of(const Grid& grid, const std::vector<Cut>& cuts,
                                   std::int64_t length) {
  std::vector<std::int64_t> edges = {0, length};
  for (const Cut& cut : cuts) edges = edges_after(edges, cut, size_along(grid, cut.axis));
  return edges;
}

std::vector<std::int64_t> draw_points(std::mt19937_64& random,
                                      const std::vector<std::int64_t>& edges, int parts) {
  std::vector<std::int64_t> points;
  for (std::size_t piece = 0; piece + 1 < edges.size(); ++piece) {
    std::uniform_int_distribution inside(edges[piece], edges[piece + 1]);
    for (int part = 1; part < parts; ++part) points.push_back(inside(random));
  }
  std::ranges::sort(points);
  return points;
}

using Coordinates = std::vector<int>;

Coordinates coordinates(const Spread& spread, int rank, const std::vector<std::string>& axes) {
  Coordinates all;
  for (const std::string& axis : axes) all.push_back(spread.coordinate(rank, axis));
  return all;
}

std::vector<std::string> partial_axes(const Spread& spread, const auto& condition) {
  std::vector<std::string> axes;
  for (const PartialAxis& each : spread.layout.partial()) {
    if (condition(each)) axes.push_back(each.axis);
  }
  return axes;
}

bool any(const PartialAxis& /*axis*/) { return true; }

}  // namespace

Grid Grid::draw(std::mt19937_64& random, int world, bool over_all) {
  Grid grid{.axes = {}, .ranks = std::vector<int>(world)};
  std::iota(grid.ranks.begin(), grid.ranks.end(), 0);
  if (!over_all || random() % 3 == 0) std::ranges::shuffle(grid.ranks, random);
  if (!over_all) grid.ranks.resize(1 + (random() % world));
  for (auto left = static_cast<int>(grid.ranks.size()); left > 1 || grid.axes.empty();) {
    int size = grid.axes.size() == 3 ? left : 1 + static_cast<int>(random() % left);
    while (left % size != 0) --size;
    grid.axes.push_back({std::string(1, static_cast<char>('a' + grid.axes.size())), size});
    left /= size;
  }
  return grid;
}

Shape draw_shape(std::mt19937_64& random, std::int64_t most_elements) {
  Shape shape(random() % 20 == 0 ? 0 : 1 + (random() % 4));
  const double side =
      std::pow(most_elements, 1 / std::max<double>(static_cast<double>(shape.size()), 1));
  for (std::int64_t& size : shape) {
    const std::int64_t most = random() % 4 == 0 ? 3 : std::llround(side);
    size = random() % 40 == 0 ? 0 : std::uniform_int_distribution<std::int64_t>(1, most)(random);
    if (random() % 4 == 0) size = (size + 7) / 8 * 8;
  }
  return shape;
}

Spread Spread::draw(std::mt19937_64& random, const Grid& grid, const Shape& shape,
                    const std::vector<Op>& ops, const Spread* like) {
  Split split(shape.size());
  std::vector<Axis> left = grid.axes;
  for (std::size_t dim = 0; like != nullptr && dim < shape.size(); ++dim) {
    for (const Cut& cut : like->layout.split()[dim]) {
      if (random() % 4 == 0) break;
      split[dim].push_back(cut);
      std::erase_if(left, [&](const Axis& axis) { return axis.name == cut.axis; });
    }
  }
  std::ranges::shuffle(left, random);
  const Op op = ops.empty() ? Op::sum : ops[random() % ops.size()];
  std::vector<PartialAxis> partial;
  for (const Axis& axis : left) {
    const auto role = random() % 6;
    if (role < 3 && !shape.empty()) {
      const std::size_t dim = random() % shape.size();
      Cut cut(axis.name);
      const auto kind = random() % 4;
      cut.is_balanced = kind == 1;
      if (kind == 0)
        cut.points = draw_points(random, edges_of(grid, split[dim], shape[dim]), axis.size);
      split[dim].push_back(cut);
    } else if (role >= 4 && !ops.empty()) {
      const bool mixes = op == Op::sum && std::ranges::count(ops, Op::avg) > 0 && random() % 4 == 0;
      partial.push_back({axis.name, mixes ? Op::avg : op});
    }
  }
  Spread spread{grid, shape, split};
  for (const PartialAxis& each : partial)
    spread.layout = spread.layout.with_partial(each.axis, each.op);
  return spread;
}

int Spread::coordinate(int rank, const std::string& axis) const {
  auto position = static_cast<int>(std::ranges::find(grid.ranks, rank) - grid.ranks.begin());
  if (position == std::ssize(grid.ranks)) return -1;
  for (auto later = grid.axes.rbegin(); later->name != axis; ++later) position /= later->size;
  return position % size_along(grid, axis);
}

Box Spread::box(int rank) const {
  Box part{Shape(shape.size()), Shape(shape.size())};
  if (coordinate(rank, "a") < 0) return part;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::size_t piece = 0;
    for (const Cut& cut : layout.split()[dim]) {
      piece = (piece * size_along(grid, cut.axis)) + coordinate(rank, cut.axis);
    }
    const std::vector edges = edges_of(grid, layout.split()[dim], shape[dim]);
    part.offset[dim] = edges[piece];
    part.shape[dim] = edges[piece + 1] - edges[piece];
  }
  return part;
}

std::vector<std::int64_t> Spread::elements(int rank) const {
  if (coordinate(rank, "a") < 0) return {};
  const Box part = box(rank);
  std::vector<std::int64_t> flat = {0};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t before : flat) {
      for (std::int64_t index = 0; index < part.shape[dim]; ++index) {
        longer.push_back((before * shape[dim]) + part.offset[dim] + index);
      }
    }
    flat = longer;
  }
  return flat;
}

Parts Spread::draw_parts(std::mt19937_64& random, int world) const {
  const bool is_partial = !layout.partial().empty();
  std::map<Coordinates, std::vector<double>> terms;
  Parts parts(world);
  for (const int rank : grid.ranks) {
    std::vector<double>& term = terms[coordinates(*this, rank, partial_axes(*this, any))];
    while (std::ssize(term) < element_count(shape)) {
      // On many ranks most terms are 0, so that their sum still fits in 8 bits.
      const bool counts = grid.ranks.size() <= 8 || (terms.size() + term.size()) % 17 == 0;
      const std::size_t unit = counts ? grid.ranks.size() : 0;
      term.push_back(
          static_cast<double>(is_partial ? unit * (random() % 4) : 1 + (random() % 250)));
    }
    for (const std::int64_t element : elements(rank)) parts[rank].push_back(term[element]);
  }
  return parts;
}

std::vector<double> Spread::value_of(const Parts& parts) const {
  std::map<Coordinates, std::map<std::int64_t, double>> terms;
  for (const int rank : grid.ranks) {
    auto& term = terms[coordinates(*this, rank, partial_axes(*this, any))];
    auto value = parts[rank].begin();
    for (const std::int64_t element : elements(rank)) {
      double& held = term.emplace(element, *value).first->second;
      if (held != *value++) held = std::nan("");
    }
  }
  const Op op = layout.partial().empty() ? Op::sum : layout.partial()[0].op;
  std::vector<double> whole;
  for (std::int64_t element = 0; element < element_count(shape); ++element) {
    std::optional<double> result;
    for (const auto& [place, term] : terms) {
      const double value = term.at(element);
      if (!result || std::isnan(value)) {
        result = value;
      } else if (op <= Op::avg) {
        *result += value;
      } else {
        result = op == Op::min ? std::min(*result, value) : std::max(*result, value);
      }
    }
    whole.push_back(result.value_or(0));
    for (const PartialAxis& each : layout.partial()) {
      if (each.op == Op::avg) whole.back() /= size_along(grid, each.axis);
    }
  }
  return whole;
}

std::ostream& operator<<(std::ostream& out, const Spread& spread) {
  for (const Axis& axis : spread.grid.axes) out << axis.name << "=" << axis.size << " ";
  return out << "over " << testing::PrintToString(spread.grid.ranks) << ", shape "
             << testing::PrintToString(spread.shape) << ", " << to_string(spread.layout);
}

Traffic least_traffic(const Spread& from, const Spread& to) {
  const auto stays = [&](const PartialAxis& axis) {
    return from.grid == to.grid && std::ranges::count(from.layout.partial(), axis) > 0 &&
           std::ranges::count(to.layout.partial(), axis) > 0;
  };
  const std::vector kept = partial_axes(from, stays);
  std::int64_t terms = 1;
  for (const std::string& axis : partial_axes(from, std::not_fn(stays)))
    terms *= size_along(from.grid, axis);
  // Along a new sum, one term needs an element. Any will do, but it is the same in all replicas.
  const std::vector summed =
      partial_axes(to, [&](const PartialAxis& axis) { return axis.op == Op::sum && !stays(axis); });
  std::vector<std::string> others;
  for (const Axis& axis : to.grid.axes) {
    if (std::ranges::count(summed, axis.name) == 0) others.push_back(axis.name);
  }

  struct Element {
    std::set<int> holders;
    std::set<Coordinates> wanted;
    std::map<Coordinates, std::int64_t> at_home;  ///< By term.
  };
  std::map<std::pair<Coordinates, std::int64_t>, Element> all;
  for (const int rank : from.grid.ranks) {
    const Coordinates term = coordinates(from, rank, kept);
    for (const std::int64_t index : from.elements(rank)) all[{term, index}].holders.insert(rank);
  }
  for (const int rank : to.grid.ranks) {
    const Coordinates term = coordinates(to, rank, kept);
    const Coordinates place = coordinates(to, rank, others);
    for (const std::int64_t index : to.elements(rank)) {
      Element& element = all[{term, index}];
      element.wanted.insert(place);
      if (element.holders.contains(rank)) ++element.at_home[coordinates(to, rank, summed)];
    }
  }
  Traffic least;
  for (const auto& [key, element] : all) {
    std::int64_t spared = 0;
    for (const auto& [term, count] : element.at_home)
      spared = std::max(spared, terms == 1 ? count : 1);
    least.elements += (terms - 1) + std::ssize(element.wanted) - spared;
    if (terms > 1 && std::ssize(element.holders) > terms) least.is_exact = false;
  }
  return least;
}

}  // namespace meshard::test
