#include "tools/model_tensors.hpp"

#include <algorithm>

#include "checkpoint/files/catalog.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

constexpr std::string_view kExpertsPart = ".experts.";

TensorShapes gpt2_tensors(const ModelConfig& config) {
  const std::int64_t hidden = config.hidden;
  TensorShapes all = {{"wte.weight", {config.vocabulary, hidden}},
                      {"wpe.weight", {config.positions, hidden}}};
  const auto add = [&](const std::string& name, const Shape& weight) {
    all[name + ".weight"] = weight;
    all[name + ".bias"] = {weight.back()};
  };
  add("ln_f", {hidden});
  for (int layer = 0; layer < config.layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    for (const char* norm : {"ln_1", "ln_2"}) add(block + norm, {hidden});
    add(block + "attn.c_attn", {hidden, 3 * hidden});
    add(block + "attn.c_proj", {hidden, hidden});
    add(block + "mlp.c_fc", {hidden, config.intermediate});
    add(block + "mlp.c_proj", {config.intermediate, hidden});
  }
  return all;
}

void add_llama_layer(const ModelConfig& config, int layer, TensorShapes& all) {
  const std::string block = fmt::format("model.layers.{}.", layer);
  const std::int64_t hidden = config.hidden;
  const auto add = [&](const std::string& name, const Shape& weight, bool has_bias = false) {
    all[block + name + ".weight"] = weight;
    if (has_bias) all[block + name + ".bias"] = {weight.front()};
  };
  const auto add_mlp = [&](const std::string& name, std::int64_t intermediate) {
    add(name + ".gate_proj", {intermediate, hidden}, config.has_mlp_bias);
    add(name + ".up_proj", {intermediate, hidden}, config.has_mlp_bias);
    add(name + ".down_proj", {hidden, intermediate}, config.has_mlp_bias);
  };

  add("input_layernorm", {hidden});
  add("post_attention_layernorm", {hidden});
  add("self_attn.q_proj", {config.heads * config.head_dim, hidden}, config.has_qkv_bias);
  add("self_attn.k_proj", {config.kv_heads * config.head_dim, hidden}, config.has_qkv_bias);
  add("self_attn.v_proj", {config.kv_heads * config.head_dim, hidden}, config.has_qkv_bias);
  add("self_attn.o_proj", {hidden, config.heads * config.head_dim}, config.has_output_bias);
  if (config.has_qk_norm) {
    add("self_attn.q_norm", {config.head_dim});
    add("self_attn.k_norm", {config.head_dim});
  }
  if (!config.has_experts(layer)) {
    add_mlp("mlp", config.intermediate);
    return;
  }
  const ModelConfig::Experts& experts = config.experts;
  add("mlp.gate", {experts.count, hidden});
  add("mlp.experts.gate_proj", {experts.count, experts.intermediate, hidden});
  add("mlp.experts.up_proj", {experts.count, experts.intermediate, hidden});
  add("mlp.experts.down_proj", {experts.count, hidden, experts.intermediate});
  if (experts.shared_intermediate) {
    add_mlp("mlp.shared_expert", *experts.shared_intermediate);
    add("mlp.shared_expert_gate", {1, hidden});
  }
}

TensorShapes llama_tensors(const ModelConfig& config) {
  TensorShapes all = {{"model.embed_tokens.weight", {config.vocabulary, config.hidden}},
                      {"model.norm.weight", {config.hidden}}};
  for (int layer = 0; layer < config.layers; ++layer) add_llama_layer(config, layer, all);
  return all;
}

/// "mlp.experts.w1.weight" for "mlp.experts.3.w1.weight". Nothing if the name has no such number.
std::optional<std::string> without_expert_number(const std::string& name) {
  const std::size_t part = name.find(kExpertsPart);
  if (part == std::string::npos) return std::nullopt;
  const std::size_t begin = part + kExpertsPart.size();
  const std::size_t end = name.find_first_not_of("0123456789", begin);
  if (end == begin || end == std::string::npos || name[end] != '.') return std::nullopt;
  return name.substr(0, begin) + name.substr(end + 1);
}

/// Most files have a tensor for each expert. Experts of different shapes stay apart.
void stack_experts(TensorShapes& all) {
  std::map<std::string, std::vector<std::string>> stacks;
  for (const auto& [name, shape] : all) {
    if (const std::optional stack = without_expert_number(name)) stacks[*stack].push_back(name);
  }
  for (const auto& [stack, names] : stacks) {
    Shape shape = all.at(names.front());
    const auto differs = [&](const std::string& name) { return all.at(name) != shape; };
    if (all.contains(stack) || std::ranges::any_of(names, differs)) continue;
    for (const std::string& name : names) all.erase(name);
    shape.insert(shape.begin(), std::ssize(names));
    all[stack] = shape;
  }
}

}  // namespace

TensorShapes tensors_of(const ModelConfig& config) {
  TensorShapes all = config.is_gpt2 ? gpt2_tensors(config) : llama_tensors(config);
  if (!config.ties_embedding) all["lm_head.weight"] = {config.vocabulary, config.hidden};
  return all;
}

TensorShapes read_tensors(const std::string& path) {
  TensorShapes all;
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
  stack_experts(all);
  return all;
}

bool is_stack_of_experts(const std::string& name, const Shape& shape) {
  return shape.size() > 1 && name.find(kExpertsPart) != std::string::npos &&
         !without_expert_number(name);
}

}  // namespace meshard::tools
