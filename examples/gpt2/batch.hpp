#pragma once

#include <cstdint>
#include <span>

namespace gpt2 {

struct BatchShape {
  int global_rows = 0;
  int rows = 0;  ///< This rank's.
  int seq = 0;

  [[nodiscard]] int tokens() const { return rows * seq; }
  [[nodiscard]] std::int64_t global_tokens() const { return std::int64_t{global_rows} * seq; }
};

/// This rank's rows of one step, one after another.
struct Batch {
  std::span<const std::uint16_t> inputs;
  std::span<const std::uint16_t> targets;
};

}  // namespace gpt2
