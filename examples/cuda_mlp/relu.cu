#include "relu.hpp"

namespace {

constexpr int kThreads = 256;

__global__ void gate_kernel(__nv_bfloat16* values, const __nv_bfloat16* gates, int count) {
  const int index = (blockIdx.x * kThreads) + threadIdx.x;
  if (index < count && !(__bfloat162float(gates[index]) > 0)) values[index] = __float2bfloat16(0);
}

}  // namespace

cudaError_t gate(cudaStream_t stream, __nv_bfloat16* values, const __nv_bfloat16* gates,
                 int count) {
  gate_kernel<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(values, gates, count);
  return cudaGetLastError();
}
