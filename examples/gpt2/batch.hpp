#pragma once

#include <cstdint>
#include <span>

namespace gpt2 {

struct BatchShape {
  int global_rows = 0;
  int rows = 0;  ///< Of one of this rank's microbatches.
  int seq = 0;
  int first_row = 0;  ///< This rank's, in the whole batch.

  [[nodiscard]] int tokens() const { return rows * seq; }
  [[nodiscard]] std::int64_t global_tokens() const { return std::int64_t{global_rows} * seq; }
};

/// This rank's rows of one microbatch, one after another.
struct Batch {
  std::span<const std::uint16_t> inputs;
  std::span<const std::uint16_t> targets;
};

}  // namespace gpt2
