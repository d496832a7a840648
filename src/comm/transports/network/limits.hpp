#pragma once

#include <cstddef>

namespace meshard::detail {

/// Over TCP, Open MPI sends a message of 64 KiB or more only after a handshake, which waits behind
/// the data that fills the link the other way. That took half of an all_gather's bandwidth.
inline constexpr std::size_t kLongestMessage = std::size_t{60} * 1024;

/// MPI buffers unexpected messages (those that arrive before their receive) without limit. So a
/// sender waits for its receiver once it is this many bytes or messages ahead.
inline constexpr std::size_t kMostUnexpectedBytes = std::size_t{32} << 20;
inline constexpr std::size_t kMostUnexpectedMessages = 1024;

}  // namespace meshard::detail
