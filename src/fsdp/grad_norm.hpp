#pragma once

#include "fsdp/model.hpp"

namespace meshard::detail {

/// clip_grad_norm for `count` models.
GradNorm clip_models(std::size_t count, const ModelAt& model_at, double max_norm,
                     const ClipOptions& options, Caller caller);

}  // namespace meshard::detail
