#pragma once

// The arithmetic and the data that the two examples share.

#include <array>
#include <cmath>
#include <cstddef>
#include <span>

inline constexpr int kWidth = 8;
using Vector = std::array<float, kWidth>;

/// A function of its number alone, so that any mesh trains on the same batch.
inline Vector sample(int number) {
  Vector x{};
  for (int index = 0; index < kWidth; ++index)
    x[index] = std::sin(static_cast<float>((number + 1) * (index + 2) * (index + number)));
  return x;
}

inline float dot(std::span<const float> left, const Vector& right) {
  float sum = 0;
  for (int index = 0; index < kWidth; ++index) sum += left[index] * right[index];
  return sum;
}

/// matrix x vector, for a square matrix.
inline Vector times(std::span<const float> matrix, const Vector& x) {
  Vector y{};
  for (std::size_t row = 0; row < kWidth; ++row) y[row] = dot(matrix.subspan(row * kWidth), x);
  return y;
}

/// The backward of `times`: adds to the matrix's gradient, and returns that of x.
inline Vector times_backward(std::span<const float> matrix, const Vector& x, const Vector& d_y,
                             std::span<float> d_matrix) {
  Vector d_x{};
  for (int index = 0; index < kWidth * kWidth; ++index) {
    d_matrix[index] += d_y[index / kWidth] * x[index % kWidth];
    d_x[index % kWidth] += d_y[index / kWidth] * matrix[index];
  }
  return d_x;
}

/// The model should learn half of each input, reversed. Adds the squared error to the loss, and
/// returns its gradient.
inline Vector compare(const Vector& y, const Vector& x, double& loss) {
  Vector d_y{};
  for (int index = 0; index < kWidth; ++index) {
    const float error = y[index] - (x[kWidth - 1 - index] / 2);
    loss += error * error;
    d_y[index] = 2 * error;
  }
  return d_y;
}
