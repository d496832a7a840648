#pragma once

#include "meshard/stream.hpp"
#include "meshard/view.hpp"

namespace meshard {

/// Converts between any two float or complex dtypes, or copies within one dtype. Local.
///
/// Rounds once, to nearest even. Keeps subnormals and infinities; NaN stays NaN, with any payload.
/// The 8-bit floats get PyTorch's bits: f8_e4m3 saturates at 448. The views have one count, and are
/// either the same view or apart.
///
/// Between the host and a GPU it only copies, so the dtypes must be equal. Such a copy is
/// asynchronous only with pinned memory. Without a stream, GPU work runs on CUDA's legacy default
/// stream, and needs a live context on that GPU.
MESHARD_API void cast(ConstView input, View output, const CallOptions& options = {});

}  // namespace meshard
