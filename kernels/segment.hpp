#pragma once

#include <cstddef>
#include <cstdint>

namespace meshard::kernels {

/// A run of a flat buffer that holds a parameter's piece. A table of them lets one launch work on
/// all pieces and leave the padding between them alone. Tables are ascending, lie on the device
/// of the buffer, and are passed as views of u64.
struct Segment {
  std::uint64_t begin = 0;
  std::uint64_t count = 0;
  std::uint64_t decays = 1;
};

inline constexpr std::size_t kWordsPerSegment = sizeof(Segment) / sizeof(std::uint64_t);

/// The f64 elements that a sum of squares works in. The result is the first.
inline constexpr std::size_t kSquaresWorkspace = 1 + 2048;

}  // namespace meshard::kernels
