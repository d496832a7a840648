#include "checkpoint/mappings/tiling.hpp"

#include <array>
#include <numeric>
#include <span>

#include "checkpoint/local_shard.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

/// The same elements, as a box of the single tensor and as a box of one part.
struct Run {
  Box in_single;
  Box in_part;
};

std::int64_t sum_of(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

void add_stack_dimension(Box& box, std::int64_t first, std::int64_t count) {
  box.offset.insert(box.offset.begin(), first);
  box.shape.insert(box.shape.begin(), count);
}

Run run_of(const PartTiling& tiling, std::size_t number, std::int64_t group) {
  const std::size_t part = number % tiling.sizes.size();
  const Box all = {Shape(tiling.slice.size(), 0), tiling.slice};
  Run run = {all, all};
  if (!tiling.slice.empty()) {
    const std::int64_t length = tiling.sizes[part] / tiling.groups;
    run.in_single.shape[tiling.dim] = run.in_part.shape[tiling.dim] = length;
    run.in_part.offset[tiling.dim] = group * length;
    run.in_single.offset[tiling.dim] =
        (group * (sum_of(tiling.sizes) / tiling.groups)) +
        (sum_of(std::span(tiling.sizes).first(part)) / tiling.groups);
  }
  if (tiling.is_stacked)
    add_stack_dimension(run.in_single, static_cast<std::int64_t>(number / tiling.sizes.size()), 1);
  return run;
}

/// What the entry holds of a box, each with its strides, and with offsets from that box's corner.
std::vector<LocalShard> shards_inside(const StateEntry& entry, const Box& box) {
  std::vector<LocalShard> shards;
  add_local_shards(entry, 0, box.shape, box.offset, shards);
  for (LocalShard& shard : shards) {
    if (shard.strides.empty()) shard.strides = strides_of(shard.box.shape);
  }
  return shards;
}

/// Turns a shard of a run in the state into a shard of the stored tensor.
void move_to_stored(const PartTiling& tiling, const Box& in_stored, LocalShard& shard) {
  const std::array lists = {&shard.box.offset, &shard.box.shape, &shard.strides};
  if (tiling.is_stacked && tiling.splits) {
    add_stack_dimension(shard.box, 0, 1);
    shard.strides.insert(shard.strides.begin(), 0);
  } else if (tiling.is_stacked) {
    for (Shape* list : lists) list->erase(list->begin());
  }
  for (std::size_t dim = 0; dim < in_stored.offset.size(); ++dim)
    shard.box.offset[dim] += in_stored.offset[dim];
  if (!tiling.transposes) return;
  for (Shape* list : lists) *list = transposed_shape(std::move(*list));
}

}  // namespace

Shape transposed_shape(Shape shape) {
  if (shape.size() >= 2) std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

Shape PartTiling::stored_shape(std::size_t stored) const {
  Shape shape = slice;
  if (!splits && !shape.empty()) shape[dim] = sizes[stored % sizes.size()];
  if (transposes) shape = transposed_shape(std::move(shape));
  if (splits && is_stacked && !is_shared_scalar) shape.insert(shape.begin(), slices);
  return shape;
}

std::vector<PartTiling::Tile> PartTiling::cut(const StateEntry& entry, std::size_t number) const {
  std::vector<Tile> tiles;
  const std::size_t stored_count = splits ? 1 : slices * sizes.size();
  for (std::size_t stored = 0; stored < stored_count; ++stored) {
    if (is_shared_scalar) {
      tiles.push_back({stored, entry});
      continue;
    }
    const Shape shape = stored_shape(stored);
    for (std::int64_t group = 0; group < groups; ++group) {
      const Run run = run_of(*this, splits ? number : stored, group);
      for (LocalShard& shard : shards_inside(entry, splits ? run.in_part : run.in_single)) {
        move_to_stored(*this, splits ? run.in_single : run.in_part, shard);
        tiles.push_back({stored, {entry.name, shape, {shard.box}, shard.memory, shard.strides}});
      }
    }
  }
  return tiles;
}

std::vector<StateEntry> PartTiling::padding_of(const StateEntry& entry) const {
  if (splits || slice.empty()) return {};
  Box padding = {Shape(slice.size(), 0), slice};
  padding.offset[dim] = sum_of(sizes);
  padding.shape[dim] -= padding.offset[dim];
  if (is_stacked) add_stack_dimension(padding, 0, slices);
  std::vector<StateEntry> entries;
  for (const LocalShard& shard : shards_inside(entry, padding))
    entries.push_back({entry.name, padding.shape, {shard.box}, shard.memory, shard.strides});
  return entries;
}

}  // namespace meshard::detail
