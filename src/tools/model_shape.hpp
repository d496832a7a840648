#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fsdp/model_spec.hpp"
#include "tools/model_config.hpp"

namespace meshard::tools {

inline constexpr const char* kModelHelp =
    "gpt2-124m, llama-8b, llama-70b, UNITSxELEMENTS, a config.json, a safetensors file or index, "
    "or a folder of these";

/// A model's parameters, in the units of a usual FSDP run: the embeddings, each layer, the rest.
struct ModelShape {
  /// What a tensor is to tensor parallelism.
  enum class Kind : std::uint8_t {
    divisible,    ///< An MLP, an expert or the vocabulary, which may be cut anywhere.
    attention,    ///< Must be cut between heads.
    keys_values,  ///< Must be cut between key/value heads.
    small,        ///< A norm, router, position embedding, or bias that follows a sum.
    unknown,
  };

  struct Param {
    std::string name;
    Shape shape;
    Kind kind = Kind::unknown;
    std::optional<std::size_t> tp_dim{};  ///< What tensor parallelism cuts.
    bool is_cut_by_ep = false;            ///< Along its first dimension.
  };

  struct Unit {
    std::string name;
    std::vector<Param> params{};
    std::optional<int> layer{};  ///< Counted from 0, in the order of the units.
    UnitOptions options{.prefix = ""};
  };

  std::vector<Unit> units;
  int layers = 0;
  /// The parameter of the first unit that the last one uses too.
  std::optional<std::size_t> tied;

  std::optional<ModelConfig> config;
  std::string why_no_config;

  /// Counts a tied parameter once.
  [[nodiscard]] std::int64_t parameters() const;
};

/// Takes what kModelHelp lists. The result knows no mesh yet: see fit_to_mesh.
ModelShape find_model(const std::string& name);

/// 1 for an axis that the mesh lacks.
int size_of_axis(const std::vector<Axis>& axes, std::string_view name);

/// Leaves attention whole where "tp" does not divide its heads. With "ep", moves each layer's
/// experts into a unit of their own, and refuses a model that has too few.
ModelShape fit_to_mesh(ModelShape model, const std::vector<Axis>& axes);

/// The axis "rep" replicates, "tp" is tensor-parallel, and all others shard.
FsdpOptions roles_by_name(const std::vector<Axis>& axes);

/// What --param-dtype asks for: a dtype, or "fp8" for quantized gathers of bf16 values.
Precision precision_named(const std::string& name);

/// Vectors, such as norms and biases, are not quantized.
ParamOptions options_of(const ModelShape::Param& param, const FsdpOptions& model);

detail::ModelSpec spec_of(const ModelShape& model, const detail::MeshShape& mesh,
                          const FsdpOptions& options, detail::Placement placement = {});

}  // namespace meshard::tools
