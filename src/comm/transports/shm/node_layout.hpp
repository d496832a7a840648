#pragma once

#include <cstddef>

namespace meshard::detail {

/// The sizes and places of what a group keeps in a node's shared memory. The block has four
/// regions, each with an equal part for every member:
///
///   heads       flags, and the messages that fit beside them
///   table       short messages side by side, if the node has a FlagTree
///   workspaces  a ring of slots; or, all together, the node's window
///   rings       point-to-point messages
///
/// Only the first two take memory from the start. A member allocates the pages of its own parts, so
/// they lie in its NUMA domain.
struct NodeLayout {
  static constexpr std::size_t kSlots = 4;
  /// The longest message that goes into the table.
  static constexpr std::size_t kTableEntryBytes = 512;
  /// What a slot has for each peer beyond `round_bytes`, so that a round can say where its pieces
  /// lie.
  static constexpr std::size_t kDirectoryEntryBytes = 24;
  /// The least room before long pieces. Large buffers often start at a page, as the first slot
  /// does, and on AMD's Zen 5, memcpy from there to 64 bytes into a page is up to 40% slower.
  static constexpr std::size_t kLeastDirectoryBytes = 256;

  /// No piece of a call that takes several rounds is shorter than this, but for a slice's last.
  static std::size_t least_piece_bytes(std::size_t chunk_bytes);

  /// The workspaces together get at least `window_bytes`.
  NodeLayout(std::size_t chunk_bytes, std::size_t node_size, bool with_tree,
             std::size_t window_bytes = 0);

  /// The offsets of a member's parts in the block.
  [[nodiscard]] std::size_t head(std::size_t member) const { return member * head_bytes; }
  [[nodiscard]] std::size_t table(std::size_t member) const {
    return head(members) + (member * table_bytes);
  }
  [[nodiscard]] std::size_t workspace(std::size_t member) const {
    return table(members) + (member * workspace_bytes);
  }
  [[nodiscard]] std::size_t rings(std::size_t member) const {
    return workspace(members) + (member * rings_bytes);
  }
  [[nodiscard]] std::size_t bytes() const { return rings(members); }

  std::size_t members;
  bool has_tree;
  std::size_t round_bytes;  ///< The most data that a member stages in one round.
  std::size_t slot_bytes;
  // For one member.
  std::size_t head_bytes;
  std::size_t table_bytes;
  std::size_t workspace_bytes;
  std::size_t rings_bytes;
};

}  // namespace meshard::detail
