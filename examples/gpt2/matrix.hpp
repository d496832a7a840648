#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace gpt2 {

/// A row-major matrix in someone else's memory, or a block of one.
template <class Float>
struct MatrixOf {
  Float* data = nullptr;
  int rows = 0;
  int columns = 0;
  int stride = columns;

  [[nodiscard]] std::span<Float> row(int index) const {
    return {data + (static_cast<std::ptrdiff_t>(index) * stride),
            static_cast<std::size_t>(columns)};
  }
  [[nodiscard]] MatrixOf block(int first_row, int height, int first_column, int width) const {
    return {row(first_row).data() + first_column, height, width, stride};
  }
  operator MatrixOf<const float>() const { return {data, rows, columns, stride}; }
};

using Matrix = MatrixOf<float>;
using ConstMatrix = MatrixOf<const float>;

/// A matrix with memory of its own.
class Activations : public Matrix {
 public:
  Activations(int height, int width)
      : Matrix{nullptr, height, width}, values_(static_cast<std::size_t>(height) * width) {
    data = values_.data();
  }
  Activations(Activations&&) noexcept = default;
  Activations& operator=(Activations&&) noexcept = default;
  Activations(const Activations&) = delete;
  Activations& operator=(const Activations&) = delete;
  ~Activations() = default;

 private:
  std::vector<float> values_;
};

struct Product {
  bool transpose_left = false;
  bool transpose_right = false;
  float scale = 1;
  float old_scale = 0;  ///< Of what `out` holds.
};

/// out = scale x left x right + old_scale x out, by OpenBLAS.
void multiply(ConstMatrix left, ConstMatrix right, Matrix out, const Product& product = {});

/// One thread a rank, unless OPENBLAS_NUM_THREADS asks for more: left alone, OpenBLAS starts a
/// thread for every core in every rank.
void choose_blas_threads();

}  // namespace gpt2
