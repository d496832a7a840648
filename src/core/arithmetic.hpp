#pragma once

#include <cstddef>

#include "meshard/dtype.hpp"

namespace meshard::detail {

inline constexpr std::size_t kCacheLine = 64;
inline constexpr std::size_t kPage = 4096;

/// The most elements in a view or tensor, so that its bytes fit 63 bits with room for padding.
inline constexpr std::size_t kMaxCount = std::size_t{1} << 58;

constexpr std::size_t ceil_div(std::size_t value, std::size_t by) { return (value + by - 1) / by; }
constexpr std::size_t round_up(std::size_t value, std::size_t to) {
  return ceil_div(value, to) * to;
}
constexpr std::size_t round_down(std::size_t value, std::size_t to) { return value / to * to; }

/// Folds a word into a hash.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ (hash >> 32) ^ word) * 0x9E3779B97F4A7C15;
  return hash + 1;
}

/// The dtype that a reduction adds in.
constexpr DType accumulator_of(DType input, DType output) {
  if (!is_float(input)) return input;
  return input == DType::f64 || output == DType::f64 ? DType::f64 : DType::f32;
}

}  // namespace meshard::detail
