#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

/// Zeroes each value whose gate is not above zero. With the values as their own gates, that is
/// ReLU; with its outputs as the gates of a gradient, it is ReLU's backward pass.
cudaError_t gate(cudaStream_t stream, __nv_bfloat16* values, const __nv_bfloat16* gates, int count);
