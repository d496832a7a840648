#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/grid.hpp"

// All that only a GPU can do. The simulator has a twin of this file, and shares everything else, so
// kernels reach memory and other threads through these functions alone.

namespace meshard::kernels::cuda {

/// Many times what any GPU runs at once, so that the last wave is a small share, and blocks end
/// often enough to let a collective of higher priority in.
inline constexpr unsigned kMostBlocks = 16384;

template <class T>
__device__ T load(const T* place) {
  return *place;
}

template <class T>
__device__ void store(T* place, T value) {
  *place = value;
}

// Left to itself, the compiler merges a vector's store with the scalar ones of the branch beside
// it.
__device__ inline void store(uint4* place, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(place)),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

/// An atomic maximum.
__device__ inline void raise_to(std::int32_t* place, std::int32_t value) {
  atomicMax(place, value);
}

/// Stores all threads' values as Measure::combine folds them: a binary tree in each warp, then the
/// warps in order. Every thread of the block calls it, once, as its last act.
template <class Measure>
__device__ void store_block_result(double* place, double value) {
  __shared__ double of_warp[kBlockThreads / kWarpThreads];
  for (unsigned distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value = Measure::combine(value, __shfl_down_sync(0xFFFFFFFF, value, distance));
  }
  if (threadIdx.x % kWarpThreads == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < kBlockThreads / kWarpThreads; ++warp) {
    value = Measure::combine(value, of_warp[warp]);
  }
  *place = value;
}

// As a grid constant, a table in the body can be indexed without a copy in local memory.
// With no least number of resident blocks, ptxas spills a few registers to fit one more.
template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 2) kernel(const __grid_constant__ Body body) {
  body(Thread{(std::size_t{blockIdx.x} * kBlockThreads) + threadIdx.x,
              std::size_t{gridDim.x} * kBlockThreads, blockIdx.x, blockIdx.y});
}

template <class Body>
cudaError_t load_kernel() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kernel<Body>);
}

// Not <<< >>>, whose error only cudaGetLastError gives, mixed with the application's.
template <class Body>
cudaError_t start_kernel(cudaStream_t stream, const char* /*name*/, Grid grid, Body body,
                         Footprints /*footprints*/) {
  void* arguments[] = {&body};
  return cudaLaunchKernel(kernel<Body>, dim3(grid.blocks, grid.rows), dim3(kBlockThreads),
                          arguments, 0, stream);
}

}  // namespace meshard::kernels::cuda
