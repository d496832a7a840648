#pragma once

#include <bit>
#include <cstddef>

#include "meshard/dtype.hpp"
#include "meshard/reduction.hpp"

namespace meshard::detail {

inline constexpr std::size_t kCacheLine = 64;
inline constexpr std::size_t kPage = 4096;

/// The most elements in a view or tensor, well within what a view can count.
inline constexpr std::size_t kMaxCount = std::size_t{1} << 54;

/// Of a distributed tensor, whose boxes must fit into a GPU kernel's arguments.
inline constexpr std::size_t kMostDimensions = 8;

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

/// A shift, because sizes are powers of two and a division shows in a short call's time.
constexpr std::size_t elements_in(std::size_t bytes, DType dtype) {
  return bytes >> std::countr_zero(size_of(dtype));
}

constexpr bool adds(Op op) { return op == Op::sum || op == Op::avg; }

constexpr bool is_logical(Op op) { return op >= Op::logical_and && op <= Op::logical_xor; }
constexpr bool is_bitwise(Op op) { return op >= Op::bit_and && op <= Op::bit_xor; }

/// An op that only the library uses, on 16-byte words that pass as located_i64. See
/// kernels::merge_statistics.
inline constexpr Op kMergeStatistics{15};

constexpr bool is_integer(DType dtype) {
  return (dtype >= DType::i8 && dtype <= DType::u64) || dtype == DType::i16 || dtype == DType::u16;
}

constexpr bool is_float8(DType dtype) { return dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2; }

constexpr bool is_located(DType dtype) {
  return dtype >= DType::located_f64 && dtype <= DType::located_i32;
}

/// The dtype that a reduction adds in.
constexpr DType accumulator_of(DType input, DType output) {
  if (is_complex(input)) return output == DType::c128 ? output : input;
  if (!is_castable_float(input)) return input;
  return input == DType::f64 || output == DType::f64 ? DType::f64 : DType::f32;
}

}  // namespace meshard::detail
