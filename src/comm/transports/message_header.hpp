#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "comm/descriptors/signature.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// What comes with each message.
struct MessageHeader {
  enum class Form : std::uint8_t {
    nothing,
    staged,     ///< The message is the data.
    continued,  ///< The same, and the sender needs another round, which its peers cannot know.
    exposed,    ///< It says where the data lies in the sender's memory.
  };

  Signature signature;
  std::uint32_t bytes = 0;  ///< Of each message.
  Form form = Form::nothing;
  DType dtype = DType::f32;  ///< Of the data.
  /// In shared memory: the low 16 bits of the message's number. Storing it publishes this header.
  /// Over MPI: the low bits of GroupChannel::cycle.
  std::uint16_t turn = 0;
};

/// The longest chunk for data that one rank writes to shared memory and another reads. They work
/// side by side from the second chunk on, so there should be several.
inline std::size_t pipelined_bytes(std::size_t bytes) {
  return std::max(2 * kPage, round_up(bytes / 8, kPage));
}

}  // namespace meshard::detail
