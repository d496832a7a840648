// What the MLP example needs beyond meshard, for the simulator: cuBLAS's product, and its own
// kernel.

#include <cublas_v2.h>

#include "examples/cuda_mlp/relu.hpp"
#include "simulator/kernel.hpp"

namespace {

using Bf16 = __nv_bfloat16;
using meshard::kernels::cuda::Thread;

cudaStream_t blas_stream = nullptr;

Bf16& element(const void* first, int index, bool writes = false) {
  return *static_cast<Bf16*>(
      meshard::sim::reach(static_cast<const Bf16*>(first) + index, 2, 2, writes));
}

std::size_t bytes_of(int pitch, int columns) { return sizeof(Bf16) * pitch * columns; }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasCreate(cublasHandle_t* /*handle*/) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasDestroy(cublasHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t /*handle*/, cudaStream_t stream) {
  blas_stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t /*handle*/, cublasOperation_t left_op,
                            cublasOperation_t right_op, int rows, int columns, int depth,
                            const void* alpha, const void* left, cudaDataType /*bf16*/,
                            int left_pitch, const void* right, cudaDataType /*bf16*/,
                            int right_pitch, const void* beta, void* out, cudaDataType /*bf16*/,
                            int out_pitch, cublasComputeType_t /*f32*/,
                            cublasGemmAlgo_t /*algorithm*/) {
  const bool left_plain = left_op == CUBLAS_OP_N;
  const bool right_plain = right_op == CUBLAS_OP_N;
  const auto body = [=, scale = *static_cast<const float*>(alpha),
                     old_share = *static_cast<const float*>(beta)](Thread thread) {
    const auto row = static_cast<int>(thread.index);
    for (int column = 0; column < columns && row < rows; ++column) {
      float sum = 0;
      for (int k = 0; k < depth; ++k) {
        sum += __bfloat162float(
                   element(left, left_plain ? row + (k * left_pitch) : k + (row * left_pitch))) *
               __bfloat162float(element(
                   right, right_plain ? k + (column * right_pitch) : column + (k * right_pitch)));
      }
      Bf16& result = element(out, row + (column * out_pitch), /*writes=*/true);
      result = (scale * sum) + (old_share != 0 ? old_share * __bfloat162float(result) : 0);
    }
  };
  const cudaError_t status = meshard::sim::start_kernel(
      blas_stream, "cublasGemmEx", /*loaded=*/true, {},
      {{left, bytes_of(left_pitch, left_plain ? depth : rows), false},
       {right, bytes_of(right_pitch, right_plain ? columns : depth), false},
       {out, bytes_of(out_pitch, columns), true}},
      body);
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t gate(cudaStream_t stream, Bf16* values, const Bf16* gates, int count) {
  return meshard::sim::start_kernel(
      stream, "gate", /*loaded=*/true, {},
      {{values, bytes_of(count, 1), true}, {gates, bytes_of(count, 1), false}}, [=](Thread thread) {
        for (int index = 0; index < count && thread.index == 0; ++index) {
          if (!(__bfloat162float(element(gates, index)) > 0)) element(values, index, true) = 0.0F;
        }
      });
}
