#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/grid.hpp"

// All that only a GPU can do. The simulator has a twin of this file, and shares everything else, so
// kernels reach memory and other threads through these functions alone.

// For a loop over an array that must stay in registers.
#define MESHARD_UNROLL _Pragma("unroll")

namespace meshard::kernels::cuda {

/// Many times what any GPU runs at once, so that the last wave is a small share, and blocks end
/// often enough to let a collective of higher priority in.
inline constexpr unsigned kMostBlocks = 65535;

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

__device__ inline void store(uint2* place, uint2 value) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(place)),
               "r"(value.x), "r"(value.y)
               : "memory");
}

/// The upper half of the 128-bit product.
__device__ inline std::uint64_t multiply_high(std::uint64_t left, std::uint64_t right) {
  return __umul64hi(left, right);
}

// Flags are words that other GPUs, or the host, use while a kernel runs. These accesses are atomic
// for the whole system, and relaxed.

__device__ inline std::uint64_t load_flag(const std::uint64_t* flag) {
  std::uint64_t value = 0;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void store_flag(std::uint64_t* flag, std::uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

/// Makes the loads of flags before it acquire, and the stores of flags after it release.
__device__ inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// The GPU's clock, which also runs while another process has the GPU.
__device__ inline std::uint64_t nanoseconds_now() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// An atomic maximum.
__device__ inline void raise_to(std::int32_t* place, std::int32_t value) {
  atomicMax(place, value);
}

__device__ inline void raise_to(std::uint64_t* place, std::uint64_t value) {
  // Most threads find that they have lost, without an atomic operation.
  if (load_flag(place) < value) atomicMax(reinterpret_cast<unsigned long long*>(place), value);
}

/// An atomic sum.
__device__ inline void add_to(std::int64_t* place, std::int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(place), static_cast<unsigned long long>(value));
}

/// The largest of value_of(lane) over the lanes of a team. A team is `size` neighbouring threads, a
/// power of two up to a warp, which all call this together.
template <class ValueOf>
__device__ std::int32_t largest_in_team(unsigned size, const ValueOf& value_of) {
  const unsigned lane = threadIdx.x & (size - 1);
  const unsigned team = (0xFFFFFFFF >> (kWarpThreads - size))
                        << ((threadIdx.x % kWarpThreads) - lane);
  std::int32_t value = value_of(lane);
  for (unsigned distance = size / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(team, value, distance));
  return value;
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
// Rows are CUDA's x, so that they run side by side: boxes that interleave then share the cache.
template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 2) kernel(const __grid_constant__ Body body) {
  body(Thread{(std::size_t{blockIdx.y} * kBlockThreads) + threadIdx.x,
              std::size_t{gridDim.y} * kBlockThreads, blockIdx.y, blockIdx.x, gridDim.x});
}

template <class Body>
struct Waiting {
  __device__ void operator()(Thread /*only*/) const {
    for (auto state = body.begin(); !body.is_over(state);) {
    }
  }

  Body body;
};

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
  return cudaLaunchKernel(kernel<Body>, dim3(grid.rows, grid.blocks), dim3(kBlockThreads),
                          arguments, 0, stream);
}

template <class Body>
cudaError_t start_waiting_kernel(cudaStream_t stream, const char* /*name*/, Waiting<Body> body) {
  void* arguments[] = {&body};
  return cudaLaunchKernel(kernel<Waiting<Body>>, dim3(1), dim3(1), arguments, 0, stream);
}

}  // namespace meshard::kernels::cuda
