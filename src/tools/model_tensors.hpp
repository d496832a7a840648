#pragma once

#include <map>
#include <string>

#include "meshard/shape.hpp"
#include "tools/model_config.hpp"

namespace meshard::tools {

/// A model's parameters, by their Hugging Face names. The experts of a layer are stacked: each of
/// their matrices is one tensor, with the experts along its first dimension.
using TensorShapes = std::map<std::string, Shape>;

/// A head that is tied to the embedding has no tensor.
TensorShapes tensors_of(const ModelConfig& config);

/// From the headers of a safetensors file, index or folder. Refuses a quantised model.
TensorShapes read_tensors(const std::string& path);

/// Whether the tensor holds all experts of a layer.
bool is_stack_of_experts(const std::string& name, const Shape& shape);

}  // namespace meshard::tools
