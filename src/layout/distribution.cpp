#include "layout/distribution.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

void apply_roles(const Layout& given, const MeshShape& mesh, Split& split,
                 std::vector<PartialAxis>& partial) {
  if (given.roles().size() != mesh.axes().size()) {
    refuse("the layout {} has {}, but the mesh {} needs one for each of its axes", to_string(given),
           counted(given.roles().size(), "role"), describe_axes(mesh.axes()));
  }
  for (std::size_t axis = 0; axis < mesh.axes().size(); ++axis) {
    const std::string& name = mesh.axes()[axis].name;
    const AxisRole& role = given.roles()[axis];
    if (const auto* term = role.get_if<Partial>()) partial.push_back({name, term->op});
    const auto* shard = role.get_if<Shard>();
    if (shard == nullptr) continue;
    if (shard->dim < -std::ssize(split) || shard->dim >= std::ssize(split)) {
      refuse("the layout {} shards dimension {}, but the tensor has {}", to_string(given),
             shard->dim, counted(split.size(), "dimension"));
    }
    split[shard->dim < 0 ? shard->dim + split.size() : shard->dim].emplace_back(name);
  }
}

Layout resolve(const Layout& given, const MeshShape& mesh, const Shape& shape) {
  if (!given.split().empty() && given.split().size() != shape.size()) {
    refuse("the split {} is for {}, but the shape [{}] has {}", to_string(given),
           counted(given.split().size(), "dimension"), join(shape), shape.size());
  }
  Split split = given.split();
  split.resize(shape.size());
  std::vector<PartialAxis> partial = given.partial();
  if (!given.roles().empty()) apply_roles(given, mesh, split, partial);

  std::vector<bool> used(mesh.axes().size());
  const auto use = [&](const std::string& axis) {
    if (used[mesh.index_of(axis)]) {
      refuse("the layout {} uses the axis \"{}\" twice", to_string(given), axis);
    }
    used[mesh.index_of(axis)] = true;
  };
  for (const std::vector<Cut>& cuts : split) {
    for (const Cut& cut : cuts) use(cut.axis);
  }
  for (const PartialAxis& each : partial) use(each.axis);

  std::ranges::sort(partial, {}, [&](const PartialAxis& each) { return mesh.index_of(each.axis); });
  Layout resolved(std::move(split));
  for (const PartialAxis& each : partial) resolved = resolved.with_partial(each.axis, each.op);
  return resolved;
}

}  // namespace

Distribution::Distribution(MeshShape mesh, std::vector<int> ranks, Shape shape,
                           const Layout& layout)
    : mesh_(std::move(mesh)),
      ranks_(std::move(ranks)),
      positions_(std::ranges::max(ranks_) + 1, -1),
      shape_(std::move(shape)),
      levels_(shape_.size()),
      partial_(mesh_.axes().size()) {
  static_cast<void>(element_count(shape_));
  if (shape_.size() > kMostDimensions) {
    refuse("the shape [{}] has {} dimensions, but a distributed tensor has at most {}",
           join(shape_), shape_.size(), kMostDimensions);
  }
  for (int position = 0; position < std::ssize(ranks_); ++position) {
    positions_[ranks_[position]] = position;
  }
  layout_ = resolve(layout, mesh_, shape_);
  for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
    for (const Cut& by : layout_.split()[dim]) cut(dim, by);
  }
  mark_partial();
}

void Distribution::cut(std::size_t dim, const Cut& by) {
  const std::int64_t parts = mesh_.size(by.axis);
  const std::vector<std::int64_t> before = edges_of(dim);
  if (by.is_balanced && !by.points.empty())
    refuse("the cut by \"{}\" is balanced, and so takes no cut points", by.axis);
  const std::size_t needed = (before.size() - 1) * (parts - 1);
  if (!by.points.empty() && by.points.size() != needed) {
    refuse("the axis \"{}\" has {}, but needs {} to cut {} of dimension {} into {}", by.axis,
           counted(by.points.size(), "cut point"), needed,
           before.size() == 2 ? "the whole" : fmt::format("each of {} pieces", before.size() - 1),
           dim, parts);
  }
  if (parts == 1) return;

  Level level{.axis = mesh_.index_of(by.axis), .edges = {0}};
  auto point = by.points.begin();
  for (std::size_t piece = 1; piece < before.size(); ++piece) {
    const std::int64_t end = before[piece];
    const std::int64_t length = (end - before[piece - 1] + parts - 1) / parts;
    for (std::int64_t part = 1; part < parts; ++part) {
      const std::int64_t last = level.edges.back();
      std::int64_t edge = by.points.empty() ? std::min(last + length, end) : *point++;
      if (by.is_balanced) edge = last + even_part(end - before[piece - 1], parts, part - 1).count;
      if (edge < last || edge > end) {
        refuse(
            "the axis \"{}\" cuts dimension {} at {}, but that point must lie from {} to {}: cut "
            "points are ascending indices of the whole dimension",
            by.axis, dim, edge, last, end);
      }
      level.edges.push_back(edge);
    }
    level.edges.push_back(end);
  }
  levels_[dim].push_back(std::move(level));
}

void Distribution::mark_partial() {
  for (const auto& [axis, op] : layout_.partial()) {
    if (op == Op::prod || op > Op::max) {
      refuse("the axis \"{}\" is partial by {}, but only sum, avg, min and max can be", axis,
             name_of(op));
    }
    // Or the value would depend on the order in which the axes are reduced.
    const Op first = layout_.partial()[0].op;
    if (op != first && !(adds(op) && adds(first))) {
      refuse("the layout {} mixes {} with {}, but only sum and avg can be mixed",
             to_string(layout_), name_of(first), name_of(op));
    }
    if (mesh_.size(axis) > 1) partial_[mesh_.index_of(axis)] = op;
  }
}

bool Distribution::cuts_by(int axis) const {
  return std::ranges::any_of(levels_, [&](const std::vector<Level>& levels) {
    return std::ranges::find(levels, axis, &Level::axis) != levels.end();
  });
}

std::optional<int> Distribution::position_of(int rank) const {
  if (rank < 0 || rank >= std::ssize(positions_) || positions_[rank] < 0) return std::nullopt;
  return positions_[rank];
}

std::size_t Distribution::piece_at(int position, std::size_t dim) const {
  std::size_t piece = 0;
  for (const Level& level : levels_[dim]) {
    piece = (piece * mesh_.size(level.axis)) + mesh_.coordinate(position, level.axis);
  }
  return piece;
}

std::vector<std::int64_t> Distribution::edges_of(std::size_t dim) const {
  return levels_[dim].empty() ? std::vector<std::int64_t>{0, shape_[dim]}
                              : levels_[dim].back().edges;
}

int Distribution::with_piece(int position, std::size_t dim, std::size_t piece) const {
  for (auto level = levels_[dim].rbegin(); level != levels_[dim].rend(); ++level) {
    const int size = mesh_.size(level->axis);
    position += (static_cast<int>(piece % size) - mesh_.coordinate(position, level->axis)) *
                mesh_.stride(level->axis);
    piece /= size;
  }
  return position;
}

int Distribution::with_index(int position, std::size_t dim, std::int64_t index) const {
  if (levels_[dim].empty()) return position;
  const std::vector<std::int64_t>& edges = levels_[dim].back().edges;
  return with_piece(position, dim, std::ranges::upper_bound(edges, index) - edges.begin() - 1);
}

bool Distribution::is_in_first_replica(int rank) const {
  const std::optional position = position_of(rank);
  for (int axis = 0; position && axis < std::ssize(partial_); ++axis) {
    if (mesh_.coordinate(*position, axis) > 0 && replicates(axis)) return false;
  }
  return position.has_value();
}

Box Distribution::box_of(int rank) const {
  const std::optional position = position_of(rank);
  Box box{.offset = Shape(shape_.size()), .shape = position ? shape_ : Shape(shape_.size())};
  for (std::size_t dim = 0; position && dim < shape_.size(); ++dim) {
    if (levels_[dim].empty()) continue;
    const std::vector<std::int64_t>& edges = levels_[dim].back().edges;
    const std::size_t piece = piece_at(*position, dim);
    box.offset[dim] = edges[piece];
    box.shape[dim] = edges[piece + 1] - edges[piece];
  }
  return box;
}

std::int64_t Distribution::count_of(int rank) const {
  return position_of(rank) ? element_count(box_of(rank).shape) : 0;
}

std::int64_t Distribution::padded_count() const {
  Shape longest = shape_;
  for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
    if (levels_[dim].empty()) continue;
    const std::vector<std::int64_t>& edges = levels_[dim].back().edges;
    longest[dim] = 0;
    for (std::size_t piece = 1; piece < edges.size(); ++piece) {
      longest[dim] = std::max(longest[dim], edges[piece] - edges[piece - 1]);
    }
  }
  return element_count(longest);
}

bool Distribution::takes_values(int rank) const {
  const std::optional position = position_of(rank);
  for (int axis = 0; position && axis < std::ssize(partial_); ++axis) {
    if (partial_[axis] == Op::sum && mesh_.coordinate(*position, axis) > 0) return false;
  }
  return position.has_value();
}

std::string Distribution::describe() const {
  return fmt::format("the mesh {}\nranks with the fingerprint {}\nthe shape [{}]\nthe layout {}",
                     describe_axes(mesh_.axes()), fingerprint(join(ranks_)), join(shape_),
                     to_string(layout_));
}

}  // namespace meshard::detail
