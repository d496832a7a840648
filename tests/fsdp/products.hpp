#pragma once

#include <vector>

#include "meshard/muon.hpp"
#include "support/reference.hpp"

namespace meshard::test {

/// A product in f64, on either device, which waits for CUDA's default stream.
inline void multiply_plainly(const MatrixProduct& product) {
  const std::vector<double> left = read(product.left);
  const std::vector<double> right = read(product.right);
  std::vector<double> output = read(product.output);
  for (std::int64_t row = 0; row < product.rows; ++row) {
    for (std::int64_t column = 0; column < product.columns; ++column) {
      double sum = 0;
      for (std::int64_t inner = 0; inner < product.depth; ++inner) {
        sum += left.at(product.transposes_left ? (inner * product.rows) + row
                                               : (row * product.depth) + inner) *
               right.at(product.transposes_right ? (column * product.depth) + inner
                                                 : (inner * product.columns) + column);
      }
      double& place = output.at((row * product.columns) + column);
      place = (product.alpha * sum) + (product.beta != 0 ? product.beta * place : 0);
    }
  }
  write(output, product.output);
}

}  // namespace meshard::test
