#pragma once

#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <random>
#include <span>
#include <vector>

#include "meshard/reduction.hpp"
#include "meshard/view.hpp"

// Plain floating-point arithmetic on doubles, which shares no code or bit tricks with the kernels.

namespace meshard::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr std::array kFloatDTypes = {DType::f64, DType::f32, DType::f16, DType::bf16};

/// The nearest value of a float dtype, ties to even. f8_e4m3 saturates.
double round_to(DType dtype, double value);

/// What passes see of a whole tensor's values after a quantized gather.
std::vector<double> quantized(std::vector<double> values, std::size_t block);

/// The same from the codes and the scales.
std::vector<double> dequantized(ConstView codes, ConstView scales, std::size_t block);

/// The elements of a view of any float dtype, alignment and device.
std::vector<double> read(ConstView view);

/// Rounds the values into the view.
void write(std::span<const double> values, View view);

/// Values of the dtype, of both signs and so many magnitudes that their sums round.
std::vector<double> random_values(std::mt19937_64& random, DType dtype, std::size_t count);

/// Whether the view holds exactly these values. Zeros differ by sign, and all NaNs are equal.
testing::AssertionResult holds(ConstView view, const std::vector<double>& expected);

/// The documented result of a reduction. `nodes` lists the inputs of each node.
struct ReferenceReduction {
  std::vector<std::vector<double>> inputs;
  std::vector<std::vector<int>> nodes;
  DType input_dtype = DType::f32;
  DType output_dtype = DType::f32;
  double divisor = 1;
  std::vector<double> added{};  ///< The output's old values, if it accumulates.
  Op op = Op::sum;

  [[nodiscard]] std::vector<double> result() const;
};

/// Memory at a chosen misalignment, between guard bytes.
class Guarded {
 public:
  Guarded(std::size_t count, DType dtype, std::size_t misalignment = 0);
  Guarded(const std::vector<double>& values, DType dtype, std::size_t misalignment = 0);

  [[nodiscard]] View view();
  [[nodiscard]] bool guards_intact() const;

 private:
  std::size_t count_;
  DType dtype_;
  std::size_t begin_;
  std::vector<std::byte> bytes_;
};

}  // namespace meshard::test
