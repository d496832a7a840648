#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fsdp/roles.hpp"

namespace meshard::detail {

/// Where everything of a model lies. Pure data, and the same on all ranks, because each parameter
/// has room for its longest part. Counts are in elements.
struct Plan {
  /// One is being filled by a pass while the other is being reduced.
  static constexpr int kGradRing = 2;

  struct Param {
    int bucket = 0;
    std::size_t offset = 0;  ///< In the bucket.
  };

  /// Those of a unit's parameters that can share a collective: a flat buffer, cut into equal
  /// shards.
  struct Bucket {
    /// Whether gathers carry codes, and passes read values.
    [[nodiscard]] bool dequantizes() const { return block > 0 && policy.param != DType::f8_e4m3; }

    /// What a gather carries for so many elements: values, or codes and then their scales.
    [[nodiscard]] std::size_t payload_bytes(std::size_t elements) const;

    int unit = 0;
    ResolvedPrecision policy;
    Axes sum_axes;
    int repeats = 1;
    bool has_grads = false;
    std::size_t block = 0;  ///< The elements that share a scale, or 0 if it is not quantized.
    std::vector<int> params{};
    std::size_t count = 0;
    std::size_t shard_count = 0;
    /// Whether passes read the shard itself, which is all of it and in their dtype.
    bool in_place = false;
    // In bytes, within the unit's slots.
    std::size_t gather_offset = 0;
    std::size_t grad_offset = 0;
    std::size_t local_offset = 0;
    std::size_t node_offset = 0;
  };

  struct Unit {
    int shard_group = 0;
    std::vector<int> buckets;  ///< Those with elements.
    /// The units that a pass needs: itself, and the owners of its tied parameters.
    /// Units without elements are left out.
    std::vector<int> needs;
    /// The units whose `needs` hold this one.
    std::vector<int> users;
    std::size_t gather_bytes = 0;
    std::size_t grad_bytes = 0;
    std::size_t local_bytes = 0;
    std::size_t node_bytes = 0;  ///< Of a rank's node shard: its share of what a gather carried.
    /// The unit's own slot, or nothing if it takes turns with other units in its shard group's ring
    /// of slots.
    std::optional<int> gather_slot;
    std::optional<int> grad_slot;
  };

  struct Ring {
    int first = 0;
    int size = 0;
  };

  /// The units that shard over one list of axes. Their buffers belong to that group.
  struct ShardGroup {
    Axes axes;
    int level = 0;  ///< UnitOptions::level.
    std::size_t ranks = 1;
    /// The fewest ranks that any of the mesh's groups along these axes has on one of its nodes.
    std::size_t fewest_on_a_node = 1;
    std::size_t code_bytes = 0;  ///< Where codes are gathered, before they are dequantized.
    Ring gather_ring{};
    Ring grad_ring{};
  };

  /// A buffer for one whole unit.
  struct Slot {
    int shard_group = 0;
    std::size_t bytes = 0;
  };

  /// The run of a parameter's part that lies in one shard.
  struct Piece {
    std::size_t shard_offset = 0;
    std::size_t part_offset = 0;
    std::size_t count = 0;
  };

  /// Refuses a model that does not fit its memory budget.
  explicit Plan(const ModelSpec& spec);

  /// For buckets that were built frozen. No slot changes its number, or shrinks.
  void give_gradients(const ModelSpec& spec, const std::set<int>& unfrozen);

  /// The piece that `member` of the shard group has of a parameter, at the mesh position in `spec`.
  [[nodiscard]] Piece piece(const ModelSpec& spec, int param, int member) const;
  /// The same for a part of `count` elements.
  [[nodiscard]] Piece piece(int param, std::size_t count, int member) const;

  [[nodiscard]] std::string describe(const ModelSpec& spec) const;

  std::vector<Param> params;
  std::vector<Bucket> buckets;
  std::vector<Unit> units;
  std::vector<ShardGroup> shard_groups;
  std::vector<Slot> gather_slots;
  std::vector<Slot> grad_slots;  ///< Some have no bytes.
  /// For an offloaded model: the GPU's room for one shard, and for one shard's gradient.
  std::size_t upload_bytes = 0;
  std::size_t download_bytes = 0;
  int prefetch = 1;
  FsdpMemory memory;
};

/// Moves what lies with the shards to FsdpMemory::offloaded.
void count_as_offloaded(FsdpMemory& memory);

}  // namespace meshard::detail
