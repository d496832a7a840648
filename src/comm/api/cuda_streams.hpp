#pragma once

#include <string>

#include "meshard/context.hpp"

namespace meshard::detail {

/// cuda::wrap and cuda::native, for code that has no CUDA headers.
Stream wrap_cuda_stream(const Context& context, void* stream, const std::string& name);
void* native_cuda_stream(const Stream& stream);

}  // namespace meshard::detail
