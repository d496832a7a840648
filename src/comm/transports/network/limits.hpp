#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace meshard::detail {

/// Over TCP, Open MPI sends a message of 64 KiB or more only after a handshake, which waits behind
/// the data that fills the link the other way. That took half of an all_gather's bandwidth.
inline constexpr std::size_t kLongestTcpMessage = std::size_t{60} * 1024;

/// The sizes of messages that suit a network. They follow the chunk size, so that tests reach all
/// paths with little data.
struct MessageSizes {
  MessageSizes(bool is_fast, std::size_t chunk_bytes)
      : longest(round_down(is_fast ? 8 * chunk_bytes : std::min(chunk_bytes, kLongestTcpMessage),
                           kCacheLine)),
        longest_one_way(is_fast ? 8 * longest : longest),
        longest_copied(is_fast ? chunk_bytes / 2 : longest),
        longest_staged_send(is_fast ? chunk_bytes / 4 : SIZE_MAX),
        longest_eager(is_fast ? (chunk_bytes / 16) - (chunk_bytes / 512) : 2 * longest),
        most_sends_ahead(is_fast ? SIZE_MAX : 4) {}

  /// With RDMA, 512 KiB take ten times as long as their handshake, and several are in flight.
  std::size_t longest;
  /// For data that is not staged and that flows one way, so that no handshake waits behind data.
  std::size_t longest_one_way;
  /// Up to this size, copying data behind a call's signature is quicker than comparing first.
  std::size_t longest_copied;
  /// A longer send between two blocking calls goes from buffer to buffer. See DirectMessages.
  std::size_t longest_staged_send;
  /// What every MPI sends without a handshake: a little under 4 KiB, which includes its own header.
  std::size_t longest_eager;
  /// By how many messages a rank's sends to a peer may run ahead of its receives. Over TCP, a send
  /// is done once the kernel has it. A long queue in one direction would delay the acknowledgements
  /// of the other, which then leaves the link idle.
  std::size_t most_sends_ahead;
};

/// MPI buffers unexpected messages (those that arrive before their receive) without limit. So a
/// sender waits for its receiver once it is this many bytes or messages ahead.
inline constexpr std::size_t kMostUnexpectedBytes = std::size_t{32} << 20;
inline constexpr std::size_t kMostUnexpectedMessages = 1024;

}  // namespace meshard::detail
