#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fsdp/model_spec.hpp"

namespace meshard::tools {

inline constexpr const char* kModelHelp =
    "gpt2-124m, llama-8b, llama-70b, UNITSxELEMENTS, or a safetensors file, index or folder";

/// A model's parameters, in the units of a usual FSDP run: the embeddings, each layer, the rest.
struct ModelShape {
  struct Param {
    std::string name;
    Shape shape;
    std::optional<std::size_t> tp_dim;  ///< What tensor parallelism cuts.
  };

  struct Unit {
    std::string name;
    std::vector<Param> params{};
  };

  std::vector<Unit> units;
  /// The parameter of the first unit that the last one uses too.
  std::optional<std::size_t> tied;
};

/// Takes what kModelHelp lists.
ModelShape find_model(const std::string& name);

/// The axis "rep" replicates, "tp" is tensor-parallel, and all others shard.
FsdpOptions roles_by_name(const std::vector<Axis>& axes);

ParamOptions options_of(const ModelShape::Param& param, const FsdpOptions& model);

detail::ModelSpec spec_of(const ModelShape& model, const detail::MeshShape& mesh,
                          const FsdpOptions& options);

}  // namespace meshard::tools
