#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/blueprint.hpp"

namespace meshard::detail {

/// Where everything of a model lies, for a shard group of some size. Pure data, the same on all
/// ranks. Sizes and offsets are in elements.
struct Plan {
  struct Param {
    std::size_t offset = 0;  ///< In its unit's flat buffer.
    std::size_t count = 0;
  };

  struct Unit {
    std::size_t shard_offset = 0;  ///< Among a rank's shards of all units.
    std::size_t shard_count = 0;   ///< The flat buffer is `ranks` of these.
    /// The units that a pass needs gathered: itself, and the owners of its tied parameters.
    /// Units without elements are left out.
    std::vector<int> needs;
    /// The units whose `needs` hold this one.
    std::vector<int> users;
    /// A slot of its own, or nothing if it takes turns in the ring.
    std::optional<int> gather_slot;
    std::optional<int> grad_slot;
  };

  /// Buffers for whole units. The first `ring` of them are used in turn.
  struct Slots {
    std::vector<std::size_t> counts;
    int ring = 0;
  };

  /// The part of a parameter that lies in one rank's shard.
  struct Piece {
    std::size_t shard_offset = 0;  ///< Among that rank's shards of all units.
    std::size_t param_offset = 0;  ///< In the flattened parameter.
    std::size_t count = 0;
  };

  Plan(const Blueprint& blueprint, int group_size);

  [[nodiscard]] std::size_t flat_count(int unit) const { return units[unit].shard_count * ranks; }
  [[nodiscard]] Piece piece(const Blueprint& blueprint, int param, int rank) const;
  [[nodiscard]] std::string describe(const Blueprint& blueprint) const;

  std::size_t ranks;
  std::vector<Param> params;
  std::vector<Unit> units;
  std::size_t shard_count = 0;  ///< Of all units together.
  Slots gather_slots;
  Slots grad_slots;
  FsdpMemory memory;
};

}  // namespace meshard::detail
