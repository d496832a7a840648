#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

#include "kernels/cuda/grid.hpp"

// Runs a kernel's body on the CPU, one thread after another.

namespace meshard::sim {

cudaError_t start_kernel(cudaStream_t stream, const char* name, bool loaded,
                         kernels::cuda::Grid grid,
                         const std::vector<kernels::cuda::Footprint>& declared,
                         const std::function<void(kernels::cuda::Thread)>& body);

/// `start` is called when the kernel begins to run. It returns a function that says whether the
/// kernel has finished.
cudaError_t start_waiting_kernel(cudaStream_t stream, const char* name, bool loaded,
                                 const std::function<std::function<bool()>()>& start);

/// For such a kernel. A flag may lie in any GPU's memory, or in pinned memory.
std::uint64_t load_flag(const std::uint64_t* flag);
void store_flag(std::uint64_t* flag, std::uint64_t value);

/// The bytes for an access of the running kernel, which must be aligned and in its footprints.
void* reach(const void* address, std::size_t bytes, std::size_t alignment, bool writes);

/// Takes each thread's value in turn, and stores them combined when it has the block's last.
void add_to_block_result(double* place, double value, double (*combine)(double, double));

}  // namespace meshard::sim
