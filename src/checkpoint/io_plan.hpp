#pragma once

#include <optional>
#include <span>
#include <vector>

#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/local_shard.hpp"

namespace meshard::detail {

/// Which rank writes or reads each file block, and which pieces this rank exchanges with other
/// ranks for that. A block's owner is a rank that holds some of its data, and if possible most or
/// all.
struct IoPlan {
  enum class Direction : std::uint8_t { to_blocks, from_blocks };

  /// The elements of a box that lie in one block. They are a stretch of its row-major order.
  struct Piece {
    std::size_t block = 0;
    std::size_t array = 0;
    Box box;
    std::int64_t first = 0;
    std::int64_t count = 0;
    int peer = 0;  ///< The holder of a piece of an own block, and the block's owner for the others.
    const LocalShard* shard = nullptr;  ///< Where this rank is the holder.
  };

  /// Each owner takes one block a round.
  struct Round {
    std::optional<std::size_t> block;
    std::vector<Piece> of_block;    ///< Each holder's pieces, in the order of its shards.
    std::vector<Piece> for_others;  ///< This rank's, in the blocks of others, in that order.
    std::uint64_t all_bytes = 0;    ///< Of all ranks' blocks.
  };

  /// Collective. All arguments must outlive the plan. For `to_blocks`, it picks one replica of each
  /// element, and refuses shards that leave a gap. With `sole_owner`, that rank owns all blocks.
  IoPlan(const Group& ranks, const BlockMap& of_blocks, std::span<const PlacedArray> of_arrays,
         std::span<const LocalShard> shards, Direction way, std::optional<int> sole_owner = {});

  [[nodiscard]] std::size_t bytes_of(const Piece& piece) const {
    return piece.count * size_of(arrays[piece.array].dtype);
  }

  /// The bytes of its block from the piece's first element to the end of its last.
  [[nodiscard]] std::pair<std::size_t, std::size_t> span_of(const Piece& piece) const;

  /// The place of the piece's box in its block, were that a view of the array's dtype.
  [[nodiscard]] std::int64_t start_of(const Piece& piece) const;

  const Group& group;
  const BlockMap& blocks;
  std::span<const PlacedArray> arrays;
  Direction direction;
  std::vector<Round> rounds;
  std::vector<int> owners;  ///< The ranks that have a block.
};

}  // namespace meshard::detail
