#include "matrix.hpp"

#include <cblas.h>

#include <cstdlib>

namespace gpt2 {

void multiply(ConstMatrix left, ConstMatrix right, Matrix out, const Product& product) {
  // A rank may have none of a dimension that is cut, and BLAS refuses a stride of 0.
  if (left.columns == 0 || right.columns == 0) {
    for (int row = 0; row < out.rows; ++row) {
      for (float& value : out.row(row))
        value = product.old_scale != 0 ? value * product.old_scale : 0;
    }
    return;
  }
  cblas_sgemm(CblasRowMajor, product.transpose_left ? CblasTrans : CblasNoTrans,
              product.transpose_right ? CblasTrans : CblasNoTrans, out.rows, out.columns,
              product.transpose_left ? left.rows : left.columns, product.scale, left.data,
              left.stride, right.data, right.stride, product.old_scale, out.data, out.stride);
}

void choose_blas_threads() {
  if (std::getenv("OPENBLAS_NUM_THREADS") == nullptr) openblas_set_num_threads(1);
}

}  // namespace gpt2
