#pragma once

#include "fsdp/model.hpp"

namespace meshard::detail {

/// Each model's index gives its handle's state.
using ModelAt = std::function<const std::shared_ptr<Model>&(std::size_t)>;

/// clip_grad_norm for `count` models.
GradNorm clip_models(std::size_t count, const ModelAt& model_at, double max_norm,
                     const ClipOptions& options, Caller caller);

}  // namespace meshard::detail
