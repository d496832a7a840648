#pragma once

// Marks code that the host's kernels and the GPU's share, so that they give the same bits.
#ifdef __CUDACC__
#define MESHARD_ON_BOTH __host__ __device__
#else
#define MESHARD_ON_BOTH
#endif
