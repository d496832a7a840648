#pragma once

#include <cuda_runtime_api.h>

namespace meshard::kernels::cuda {

/// Loads all kernels onto the current GPU. CUDA would load each at its first launch, which waits
/// for running kernels, and so can deadlock with a collective.
void preload();

/// Adds to what preload loads. Returns true.
bool list_kernel(cudaError_t (*load)());

void check_launch(cudaError_t status, const char* kernel);

}  // namespace meshard::kernels::cuda
