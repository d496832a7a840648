#include "tools/model_shape.hpp"

#include <algorithm>
#include <map>

#include "checkpoint/files/catalog.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

using Shapes = std::map<std::string, Shape>;

Shapes gpt2(std::int64_t layers, std::int64_t width) {
  Shapes all = {{"wte.weight", {50257, width}}, {"wpe.weight", {1024, width}}};
  const auto add = [&](const std::string& name, const Shape& weight) {
    all[name + ".weight"] = weight;
    all[name + ".bias"] = {weight.back()};
  };
  add("ln_f", {width});
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    for (const char* norm : {"ln_1", "ln_2"}) add(block + norm, {width});
    add(block + "attn.c_attn", {width, 3 * width});
    add(block + "attn.c_proj", {width, width});
    add(block + "mlp.c_fc", {width, 4 * width});
    add(block + "mlp.c_proj", {4 * width, width});
  }
  return all;
}

/// Of Llama 3, which has 8 heads of 128 for keys and values.
Shapes llama(std::int64_t layers, std::int64_t width, std::int64_t hidden) {
  Shapes all = {{"model.embed_tokens.weight", {128256, width}},
                {"model.norm.weight", {width}},
                {"lm_head.weight", {128256, width}}};
  const Shapes of_layer = {
      {"input_layernorm", {width}},         {"post_attention_layernorm", {width}},
      {"self_attn.q_proj", {width, width}}, {"self_attn.k_proj", {1024, width}},
      {"self_attn.v_proj", {1024, width}},  {"self_attn.o_proj", {width, width}},
      {"mlp.gate_proj", {hidden, width}},   {"mlp.up_proj", {hidden, width}},
      {"mlp.down_proj", {width, hidden}}};
  for (int layer = 0; layer < layers; ++layer) {
    for (const auto& [name, shape] : of_layer)
      all[fmt::format("model.layers.{}.{}.weight", layer, name)] = shape;
  }
  return all;
}

std::optional<Shapes> equal_layers(std::string_view name) {
  const std::vector sizes = detail::split(name, 'x');
  const int layers = detail::parse_number<int>(sizes[0]).value_or(0);
  const std::int64_t elements = detail::parse_number<std::int64_t>(sizes.back()).value_or(0);
  if (sizes.size() != 2 || layers < 1 || elements < 1) return std::nullopt;
  if (layers > 10'000) detail::refuse("the model {} has more than 10000 units", name);
  Shapes all;
  for (int layer = 0; layer < layers; ++layer)
    all[fmt::format("layers.{}.weight", layer)] = {elements};
  return all;
}

Shapes read_shapes(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::symlink_status(path, ignored).type() ==
      std::filesystem::file_type::not_found) {
    detail::refuse("there is no model \"{}\"; give {}", path, kModelHelp);
  }
  Shapes all;
  for (const auto& [name, stored] : detail::read_section(path, "model")) {
    // Older GPT-2 files hold their attention masks.
    const bool is_mask = name.ends_with(".attn.masked_bias") ||
                         (name.ends_with(".attn.bias") && stored.shape.size() == 4);
    const bool has_floats = stored.dtype_name.starts_with("F") || stored.dtype_name == "BF16";
    // Counters and position ids are small. Anything larger is a quantised weight.
    if (!has_floats && !is_mask && element_count(stored.shape) > 1 << 16) {
      detail::refuse("{} holds \"{}\" as {}; only a model of floats can be planned", path, name,
                     stored.dtype_name);
    }
    if (has_floats && !is_mask) all[name] = stored.shape;
  }
  if (all.empty()) detail::refuse("{} holds no tensor of floats", path);
  return all;
}

bool names_any(const std::string& name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return name.find(part) != std::string::npos; });
}

std::optional<std::size_t> tp_dim_of(const std::string& name, const Shape& shape) {
  if (shape.empty()) return std::nullopt;
  if (names_any(name, {"mlp.c_fc."})) return shape.size() - 1;
  if (names_any(name,
                {"mlp.c_proj.weight", "q_proj.", "k_proj.", "v_proj.", "gate_proj.", "up_proj."}))
    return 0;
  if (names_any(name, {"o_proj.weight", "down_proj.weight"})) return shape.size() - 1;
  return std::nullopt;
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

ModelShape into_units(const Shapes& shapes) {
  ModelShape::Unit embedding{"embedding"};
  ModelShape::Unit head{"head"};
  std::map<std::pair<std::string, int>, std::vector<ModelShape::Param>> layers;
  ModelShape model;
  bool has_own_head = false;
  for (const auto& [name, shape] : shapes) {
    const ModelShape::Param param = {name, shape, tp_dim_of(name, shape)};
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
    model.units.push_back({layer.first + std::to_string(layer.second), params});
  if (!head.params.empty() || model.tied) model.units.push_back(head);
  return model;
}

}  // namespace

ModelShape find_model(const std::string& name) {
  if (name == "gpt2-124m") return into_units(gpt2(12, 768));
  if (name == "llama-8b") return into_units(llama(32, 4096, 14336));
  if (name == "llama-70b") return into_units(llama(80, 8192, 28672));
  const std::optional equal = equal_layers(name);
  return into_units(equal ? *equal : read_shapes(name));
}

FsdpOptions roles_by_name(const std::vector<Axis>& axes) {
  FsdpOptions options;
  for (const Axis& axis : axes) {
    if (axis.name == "rep") options.replicate = {"rep"};
    if (axis.name == "tp") options.tensor_parallel = {"tp"};
  }
  return options;
}

ParamOptions options_of(const ModelShape::Param& param, const FsdpOptions& model) {
  if (!param.tp_dim || model.tensor_parallel.empty()) return {};
  ParamOptions options{.split = Split(param.shape.size())};
  options.split[*param.tp_dim].emplace_back("tp");
  return options;
}

detail::ModelSpec spec_of(const ModelShape& model, const detail::MeshShape& mesh,
                          const FsdpOptions& options) {
  detail::ModelSpec spec(mesh, 0, options);
  for (const ModelShape::Unit& unit : model.units) {
    const int index = spec.add_unit(unit.name, {.prefix = ""});
    for (const ModelShape::Param& param : unit.params) {
      spec.add_param(index, param.name, param.shape, options_of(param, options));
    }
  }
  if (model.tied) spec.tie(static_cast<int>(model.units.size()) - 1, static_cast<int>(*model.tied));
  return spec;
}

}  // namespace meshard::tools
