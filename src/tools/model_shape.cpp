#include "tools/model_shape.hpp"

#include <algorithm>

#include "checkpoint/files/file.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/model_tensors.hpp"

namespace meshard::tools {
namespace {

using TensorKind = ModelShape::Kind;

std::optional<ModelConfig> built_in_config(std::string_view name) {
  const auto llama3 = [](int layers, std::int64_t heads, std::int64_t intermediate) {
    return ModelConfig{.layers = layers,
                       .vocabulary = 128256,
                       .hidden = heads * 128,
                       .intermediate = intermediate,
                       .heads = heads,
                       .kv_heads = 8,
                       .head_dim = 128};
  };
  if (name == "llama-8b") return llama3(32, 32, 14336);
  if (name == "llama-70b") return llama3(80, 64, 28672);
  if (name != "gpt2-124m") return std::nullopt;
  return ModelConfig{.is_gpt2 = true,
                     .layers = 12,
                     .vocabulary = 50257,
                     .hidden = 768,
                     .intermediate = 3072,
                     .heads = 12,
                     .kv_heads = 12,
                     .head_dim = 64,
                     .ties_embedding = true,
                     .positions = 1024,
                     .has_dropout = true,
                     .has_unfused_gelu = true};
}

std::optional<TensorShapes> equal_layers(std::string_view name) {
  const std::vector sizes = detail::split(name, 'x');
  const int layers = detail::parse_number<int>(sizes[0]).value_or(0);
  const std::int64_t elements = detail::parse_number<std::int64_t>(sizes.back()).value_or(0);
  if (sizes.size() != 2 || layers < 1 || elements < 1) return std::nullopt;
  if (layers > 10'000) detail::refuse("the model {} has more than 10000 units", name);
  TensorShapes all;
  for (int layer = 0; layer < layers; ++layer)
    all[fmt::format("layers.{}.weight", layer)] = {1, elements};
  return all;
}

bool names_any(const std::string& name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return name.find(part) != std::string::npos; });
}

/// As in Megatron: the first matrices of attention and of an MLP are cut by their outputs, the
/// last ones by their inputs, and the embedding and the head by the vocabulary.
ModelShape::Param classify(const std::string& name, const Shape& shape) {
  const auto is = [&](std::initializer_list<std::string_view> parts) {
    return !shape.empty() && names_any(name, parts);
  };
  const auto cut = [&](TensorKind kind, std::size_t dim) {
    return ModelShape::Param{name, shape, kind, dim};
  };
  const std::size_t last = shape.size() - 1;
  const bool is_bias = shape.size() == 1 || name.ends_with("bias");
  const std::size_t outputs = is_bias ? last : last - 1;
  if (is({"embed_tokens.", "wte.", "embed_in.", "lm_head.", "embed_out."}))
    return cut(TensorKind::divisible, 0);
  if (is({"q_proj."})) return cut(TensorKind::attention, outputs);
  if (is({"k_proj.", "v_proj."})) return cut(TensorKind::keys_values, outputs);
  if (is({"o_proj.weight"})) return cut(TensorKind::attention, last);
  if (is({"gate_proj", "up_proj", ".w1.", ".w3."})) return cut(TensorKind::divisible, outputs);
  if (is({"down_proj", ".w2."}) && !is_bias) return cut(TensorKind::divisible, last);
  // GPT-2 stores its matrices transposed.
  if (is({"attn.c_attn."})) return cut(TensorKind::attention, last);
  if (is({"attn.c_proj.weight"})) return cut(TensorKind::attention, 0);
  if (is({"mlp.c_fc."})) return cut(TensorKind::divisible, last);
  if (is({"mlp.c_proj.weight"})) return cut(TensorKind::divisible, 0);
  const bool is_small = is({"norm", "ln_", "wpe.", "bias", "gate.weight", "router"});
  return {name, shape, is_small ? TensorKind::small : TensorKind::unknown};
}

/// What comes before the name's first number, and that number.
std::optional<std::pair<std::string, int>> layer_of(const std::string& name) {
  std::string before;
  for (const std::string_view part : detail::split(name, '.')) {
    if (const std::optional number = detail::parse_number<int>(part))
      return std::pair(before, *number);
    before += std::string(part) + ".";
  }
  return std::nullopt;
}

ModelShape into_units(const TensorShapes& shapes) {
  ModelShape::Unit embedding{"embedding"};
  ModelShape::Unit head{"head"};
  std::map<std::pair<std::string, int>, std::vector<ModelShape::Param>> layers;
  ModelShape model;
  bool has_own_head = false;
  for (const auto& [name, shape] : shapes) {
    const ModelShape::Param param = classify(name, shape);
    const bool is_head = names_any(name, {"lm_head.", "embed_out."});
    has_own_head = has_own_head || is_head;
    if (const std::optional layer = layer_of(name)) {
      layers[*layer].push_back(param);
    } else if (!is_head && names_any(name, {"embed", "wte.", "wpe."})) {
      if (names_any(name, {"wte.", "embed_tokens."})) model.tied = embedding.params.size();
      embedding.params.push_back(param);
    } else {
      head.params.push_back(param);
    }
  }
  if (has_own_head) model.tied.reset();
  if (!embedding.params.empty()) model.units.push_back(embedding);
  for (const auto& [layer, params] : layers)
    model.units.push_back({layer.first + std::to_string(layer.second), params, model.layers++});
  if (!head.params.empty() || model.tied) model.units.push_back(head);
  return model;
}

ModelShape from_config(const ModelConfig& config) {
  ModelShape model = into_units(tensors_of(config));
  model.config = config;
  return model;
}

ModelShape without_config(const TensorShapes& shapes, std::string why) {
  ModelShape model = into_units(shapes);
  model.why_no_config = std::move(why);
  return model;
}

/// The weights decide the shapes. The config adds what they do not show, such as the heads.
ModelShape from_weights_and_config(const std::string& folder, const std::string& config_path) {
  std::optional<ModelConfig> config;
  std::string problem;
  try {
    config = read_model_config(config_path);
  } catch (const Error& error) {
    problem = detail::split(error.what(), ';').front();
  }
  TensorShapes shapes;
  try {
    shapes = read_tensors(folder);
  } catch (const Error& error) {
    if (!config) throw;
    throw detail::suffixed(
        error, detail::format_printable("to plan without the weights, give {}", config_path));
  }
  if (!config) return without_config(shapes, problem);
  // Some files hold a copy of a tied head, which transformers drops when it loads them.
  if (config->ties_embedding) shapes.erase("lm_head.weight");
  ModelShape model = into_units(shapes);
  if (model.layers == config->layers) {
    model.config = config;
  } else {
    model.why_no_config = fmt::format("{} has {}, but the weights have {}", config_path,
                                      detail::counted(config->layers, "layer"), model.layers);
  }
  return model;
}

ModelShape read_model(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (fs::symlink_status(path, ignored).type() == fs::file_type::not_found)
    detail::refuse("there is no model \"{}\"; give {}", path, kModelHelp);
  const fs::path config = fs::path(path) / "config.json";
  if (!fs::is_directory(path, ignored)) {
    if (is_config_file(path)) return from_config(read_model_config(path));
  } else if (detail::is_listed(config)) {
    const auto is_weights = [](const std::string& name) { return name.ends_with(".safetensors"); };
    return std::ranges::any_of(detail::list_folder(path), is_weights)
               ? from_weights_and_config(path, config)
               : from_config(read_model_config(config));
  }
  return without_config(read_tensors(path), path + " is no folder with a config.json");
}

void keep_heads_whole(ModelShape& model, const ModelConfig& config, int tp) {
  for (ModelShape::Unit& unit : model.units) {
    for (ModelShape::Param& param : unit.params) {
      if ((param.kind == TensorKind::attention && config.heads % tp != 0) ||
          (param.kind == TensorKind::keys_values && config.kv_heads % tp != 0))
        param.tp_dim.reset();
    }
  }
}

/// Takes the experts out of a layer's unit.
ModelShape::Unit take_experts(ModelShape::Unit& layer, const AxisNames& shard_axes, int ep) {
  ModelShape::Unit experts{layer.name + ".experts", {}, layer.layer};
  experts.options.shard = shard_axes;
  experts.options.sharded = !shard_axes.empty();
  for (ModelShape::Param& param : std::exchange(layer.params, {})) {
    param.is_cut_by_ep = is_stack_of_experts(param.name, param.shape);
    if (param.is_cut_by_ep && param.shape[0] < ep) {
      detail::refuse("the axis ep has {} ranks, but {} has only {}; make ep smaller", ep,
                     layer.name, detail::counted(param.shape[0], "expert"));
    }
    (param.is_cut_by_ep ? experts : layer).params.push_back(param);
  }
  return experts;
}

void separate_experts(ModelShape& model, const std::vector<Axis>& axes, int ep) {
  AxisNames shard_axes = roles_by_name(axes).shard;
  std::erase(shard_axes, "ep");
  std::vector<ModelShape::Unit> units;
  for (ModelShape::Unit& unit : model.units) {
    units.push_back(std::move(unit));
    if (!units.back().layer) continue;
    ModelShape::Unit experts = take_experts(units.back(), shard_axes, ep);
    if (!experts.params.empty()) units.push_back(std::move(experts));
  }
  if (units.size() == model.units.size()) {
    detail::refuse(
        "the axis ep divides experts, but the model has none; to shard over it, call it dp");
  }
  model.units = std::move(units);
}

}  // namespace

std::int64_t ModelShape::parameters() const {
  std::int64_t count = 0;
  for (const Unit& unit : units) {
    for (const Param& param : unit.params) {
      count += element_count(param.shape);
      if (std::cmp_greater(count, detail::kMaxCount))
        detail::refuse("the model has too many parameters to count");
    }
  }
  return count;
}

ModelShape find_model(const std::string& name) {
  if (const std::optional config = built_in_config(name)) return from_config(*config);
  if (const std::optional equal = equal_layers(name))
    return without_config(*equal, name + " gives only the sizes of units");
  return read_model(name);
}

int size_of_axis(const std::vector<Axis>& axes, std::string_view name) {
  const auto axis = std::ranges::find(axes, name, &Axis::name);
  return axis == axes.end() ? 1 : axis->size;
}

ModelShape fit_to_mesh(ModelShape model, const std::vector<Axis>& axes) {
  if (model.config) keep_heads_whole(model, *model.config, size_of_axis(axes, "tp"));
  if (const int ep = size_of_axis(axes, "ep"); ep > 1) separate_experts(model, axes, ep);
  return model;
}

FsdpOptions roles_by_name(const std::vector<Axis>& axes) {
  const bool has_ep = size_of_axis(axes, "ep") > 1;
  FsdpOptions options;
  for (const Axis& axis : axes) {
    if (axis.name == "rep") {
      options.replicate = {"rep"};
    } else if (axis.name == "tp") {
      options.tensor_parallel = {"tp"};
    } else if (has_ep) {
      // The default would leave ep out of the shard axes, because it splits parameters.
      options.shard.push_back(axis.name);
    }
  }
  return options;
}

Precision precision_named(const std::string& name) {
  if (name == "fp8") return {.param = DType::bf16, .quantize = true};
  return {.param = parse_dtype(name)};
}

ParamOptions options_of(const ModelShape::Param& param, const FsdpOptions& model) {
  ParamOptions options;
  if (param.shape.size() < 2) {
    options.precision.quantize = false;
    if (model.precision.param == DType::f8_e4m3) options.precision.param = DType::bf16;
  }
  const bool is_cut_by_tp = param.tp_dim && detail::has(model.tensor_parallel, "tp");
  if (is_cut_by_tp || param.is_cut_by_ep) options.split = Split(param.shape.size());
  if (param.is_cut_by_ep) options.split[0].emplace_back("ep");
  if (is_cut_by_tp) options.split[*param.tp_dim].emplace_back("tp");
  return options;
}

detail::ModelSpec spec_of(const ModelShape& model, const detail::MeshShape& mesh,
                          const FsdpOptions& options, detail::Placement placement) {
  detail::ModelSpec spec(mesh, 0, options, std::move(placement));
  for (const ModelShape::Unit& unit : model.units) {
    const int index = spec.add_unit(unit.name, unit.options);
    for (const ModelShape::Param& param : unit.params) {
      spec.add_param(index, param.name, param.shape, options_of(param, options));
    }
  }
  if (model.tied) spec.tie(static_cast<int>(model.units.size()) - 1, static_cast<int>(*model.tied));
  return spec;
}

}  // namespace meshard::tools
