#include "comm/transports/shm/node_layout.hpp"

#include <algorithm>

#include "comm/transports/shm/arena_map.hpp"
#include "comm/transports/shm/node_channel.hpp"
#include "comm/transports/shm/shm_peer_channel.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kPiecesInAChunk = 8;

// A round grows with the node so that each peer still gets a piece, but only up to this many
// chunks. Beyond 33 members, a round serves some of the peers.
constexpr std::size_t kMostChunksInARound = 4;

std::size_t round_bytes_of(std::size_t chunk_bytes, std::size_t members) {
  const std::size_t chunks =
      std::clamp<std::size_t>(ceil_div(members - 1, kPiecesInAChunk), 1, kMostChunksInARound);
  return std::max(chunks * round_down(chunk_bytes, kApart), members * kApart);
}

}  // namespace

std::size_t NodeLayout::least_piece_bytes(std::size_t chunk_bytes) {
  return std::max(round_down(chunk_bytes / kPiecesInAChunk, kCacheLine), kCacheLine);
}

NodeLayout::NodeLayout(std::size_t chunk_bytes, std::size_t node_size, bool with_tree,
                       std::size_t window_bytes)
    : members(node_size),
      has_tree(with_tree),
      round_bytes(round_bytes_of(chunk_bytes, members)),
      slot_bytes(round_up(std::max(round_bytes + std::max((members * kDirectoryEntryBytes) + kApart,
                                                          kLeastDirectoryBytes),
                                   ceil_div(window_bytes, members * kSlots)),
                          kApart)),
      head_bytes(round_up(NodeChannel::head_bytes(has_tree), page_bytes())),
      table_bytes(has_tree ? round_up(kSlots * kTableEntryBytes, page_bytes()) : 0),
      workspace_bytes(round_up(kSlots * slot_bytes, page_bytes())),
      rings_bytes(round_up(PeerRings::part_bytes(chunk_bytes, members), page_bytes())) {}

}  // namespace meshard::detail
