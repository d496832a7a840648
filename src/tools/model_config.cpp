#include "tools/model_config.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/files/json_file.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

constexpr std::uint64_t kLongestConfig = std::uint64_t{16} << 20;
// Far above any real model, so that only a mistake is refused.
constexpr std::int64_t kMostLayers = 10'000;
constexpr std::int64_t kLargestSize = 1 << 24;

/// A key, and the other name that transformers takes for it.
struct ConfigKey {
  const char* name;
  const char* alias = nullptr;
};

/// Typed and checked access to the keys of a config.
class ConfigReader {
 public:
  explicit ConfigReader(const std::filesystem::path& path) : file_(path) {
    detail::reject_impostors(file_);
    if (file_.size() > kLongestConfig)
      reject("has {}, which is too much for a model's config",
             detail::describe_bytes(file_.size()));
    const std::string text = file_.read_text(0, file_.size());
    if (text.substr(0, 4).find('\0') != std::string::npos)
      reject("is not UTF-8, but perhaps UTF-16; save it as UTF-8");
    json_ = detail::parse_object(file_, text);
  }

  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> text, Args&&... args) const {
    detail::reject(file_, text, std::forward<Args>(args)...);
  }

  [[nodiscard]] bool has(const char* key) const { return json_.contains(key); }
  [[nodiscard]] bool has_value(const char* key) const { return has(key) && !json_[key].is_null(); }

  /// For a key whose default is a constant of the family.
  std::int64_t size(ConfigKey key, std::int64_t otherwise, std::int64_t least = 1,
                    std::int64_t most = kLargestSize) {
    const bool has_alias = key.alias != nullptr && has(key.alias);
    if (has_alias && has(key.name) && json_[key.name] != json_[key.alias])
      reject("has different values for {} and {}, which mean the same", key.name, key.alias);
    const char* name = has_alias ? key.alias : key.name;
    if (has(name)) return whole(name, json_[name], least, most);
    defaults.push_back(fmt::format("{} {}", name, otherwise));
    return otherwise;
  }

  /// For a key that may be absent or null, because its value then follows from others.
  [[nodiscard]] std::optional<std::int64_t> optional_size(const char* key) const {
    return has_value(key) ? std::optional(whole(key, json_[key], 1, kLargestSize)) : std::nullopt;
  }

  [[nodiscard]] bool flag(const char* key, bool otherwise) const {
    return has(key) ? checked(key, json_[key].is_boolean(), "true or false").get<bool>()
                    : otherwise;
  }

  [[nodiscard]] double number(const char* key, double otherwise) const {
    return has(key) ? checked(key, json_[key].is_number(), "a number").get<double>() : otherwise;
  }

  [[nodiscard]] std::string text(const char* key, const char* otherwise) const {
    return has(key) ? checked(key, json_[key].is_string(), "a string").get<std::string>()
                    : otherwise;
  }

  [[nodiscard]] std::set<int> layer_list(const char* key) const {
    std::set<int> layers;
    if (!has_value(key)) return layers;
    for (const detail::Json& layer : checked(key, json_[key].is_array(), "a list of layers"))
      layers.insert(static_cast<int>(whole(key, layer, 0, kMostLayers)));
    return layers;
  }

  std::vector<std::string> defaults;

 private:
  const detail::Json& checked(const char* key, bool is_valid, const char* expected) const {
    if (!is_valid) reject("has {:.60} for {}, which must be {}", json_[key].dump(), key, expected);
    return json_[key];
  }

  std::int64_t whole(const char* key, const detail::Json& value, std::int64_t least,
                     std::int64_t most) const {
    // A script that computes a size often writes it as 4096.0.
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number != std::floor(number) || number < static_cast<double>(least) ||
        number > static_cast<double>(most)) {
      reject("has {:.60} for {}, which must be a whole number from {} to {}", value.dump(), key,
             least, most);
    }
    return static_cast<std::int64_t>(number);
  }

  detail::File file_;
  detail::Json json_;
};

/// The defaults of a family that is built like Llama. A size of 0 follows from the others.
struct LlamaDefaults {
  std::int64_t vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim = 0;
};

std::int64_t width_of_a_head(const ConfigReader& reader, const ModelConfig& config) {
  if (config.hidden % config.heads != 0) {
    reader.reject("has a hidden size of {}, which its {} attention heads do not divide",
                  config.hidden, config.heads);
  }
  return config.hidden / config.heads;
}

ModelConfig read_like_llama(ConfigReader& reader, const LlamaDefaults& family) {
  ModelConfig config;
  config.vocabulary = reader.size({"vocab_size"}, family.vocabulary);
  config.hidden = reader.size({"hidden_size"}, family.hidden);
  config.intermediate = reader.size({"intermediate_size"}, family.intermediate);
  config.layers =
      static_cast<int>(reader.size({"num_hidden_layers"}, family.layers, 1, kMostLayers));
  config.heads = reader.size({"num_attention_heads"}, family.heads);
  // Null asks for the derived value, also where an absent key has a constant default.
  const auto size_if_any = [&](const char* key, std::int64_t otherwise) {
    return otherwise == 0 || reader.has(key) ? reader.optional_size(key)
                                             : reader.size({key}, otherwise);
  };
  config.kv_heads = size_if_any("num_key_value_heads", family.kv_heads).value_or(config.heads);
  if (config.heads % config.kv_heads != 0) {
    reader.reject("has {} attention heads, which is no multiple of num_key_value_heads, {}{}",
                  config.heads, config.kv_heads,
                  reader.has("num_key_value_heads") ? "" : " by default");
  }
  const std::optional head_dim = size_if_any("head_dim", family.head_dim);
  config.head_dim = head_dim ? *head_dim : width_of_a_head(reader, config);
  config.ties_embedding = reader.flag("tie_word_embeddings", false);
  return config;
}

ModelConfig read_llama(ConfigReader& reader) {
  ModelConfig config = read_like_llama(reader, {32000, 4096, 11008, 32, 32, 0});
  config.has_qkv_bias = config.has_output_bias = reader.flag("attention_bias", false);
  config.has_mlp_bias = reader.flag("mlp_bias", false);
  return config;
}

ModelConfig read_mistral(ConfigReader& reader) {
  return read_like_llama(reader, {32000, 4096, 14336, 32, 32, 8});
}

ModelConfig read_mixtral(ConfigReader& reader) {
  ModelConfig config = read_mistral(reader);
  config.experts = {.count = reader.size({"num_local_experts", "num_experts"}, 8),
                    .per_token = reader.size({"num_experts_per_tok"}, 2),
                    .intermediate = config.intermediate};
  return config;
}

ModelConfig read_qwen2(ConfigReader& reader) {
  ModelConfig config = read_like_llama(reader, {151936, 4096, 22016, 32, 32, 32});
  config.has_qkv_bias = true;
  return config;
}

ModelConfig read_like_qwen3(ConfigReader& reader, const LlamaDefaults& family) {
  ModelConfig config = read_like_llama(reader, family);
  config.has_qkv_bias = config.has_output_bias = reader.flag("attention_bias", false);
  config.has_qk_norm = true;
  return config;
}

ModelConfig read_qwen3(ConfigReader& reader) {
  return read_like_qwen3(reader, {151936, 4096, 22016, 32, 32, 32, 128});
}

ModelConfig::Experts read_qwen_experts(ConfigReader& reader, ConfigKey count_key,
                                       const ModelConfig::Experts& family) {
  return {.count = reader.size(count_key, family.count, 0),
          .per_token = reader.size({"num_experts_per_tok"}, family.per_token),
          .intermediate = reader.size({"moe_intermediate_size"}, family.intermediate),
          .step = static_cast<int>(reader.optional_size("decoder_sparse_step").value_or(1)),
          .dense_layers = reader.layer_list("mlp_only_layers")};
}

ModelConfig read_qwen2_moe(ConfigReader& reader) {
  ModelConfig config = read_like_llama(reader, {151936, 2048, 5632, 24, 16, 16});
  config.has_qkv_bias = reader.flag("qkv_bias", true);
  config.experts = read_qwen_experts(reader, {"num_experts"}, {60, 4, 1408});
  config.experts.shared_intermediate = reader.size({"shared_expert_intermediate_size"}, 5632, 0);
  return config;
}

ModelConfig read_qwen3_moe(ConfigReader& reader) {
  ModelConfig config = read_like_qwen3(reader, {151936, 2048, 6144, 24, 32, 4});
  config.experts = read_qwen_experts(reader, {"num_experts", "num_local_experts"}, {128, 8, 768});
  return config;
}

ModelConfig read_gpt2(ConfigReader& reader) {
  if (reader.flag("add_cross_attention", false))
    reader.reject("has add_cross_attention; give the model's safetensors files instead");
  ModelConfig config{.is_gpt2 = true};
  config.vocabulary = reader.size({"vocab_size"}, 50257);
  config.hidden = reader.size({"n_embd", "hidden_size"}, 768);
  config.intermediate = reader.optional_size("n_inner").value_or(4 * config.hidden);
  config.layers =
      static_cast<int>(reader.size({"n_layer", "num_hidden_layers"}, 12, 1, kMostLayers));
  config.heads = config.kv_heads = reader.size({"n_head", "num_attention_heads"}, 12);
  config.head_dim = width_of_a_head(reader, config);
  config.positions = reader.size({"n_positions", "max_position_embeddings"}, 1024);
  config.ties_embedding = reader.flag("tie_word_embeddings", true);
  config.has_dropout = reader.number("resid_pdrop", 0.1) > 0;
  config.has_unfused_gelu = reader.text("activation_function", "gelu_new") == "gelu_new";
  return config;
}

struct ModelFamily {
  std::string_view model_type;
  ModelConfig (*read)(ConfigReader&);
};

constexpr auto kModelFamilies = std::to_array<ModelFamily>({{"gpt2", read_gpt2},
                                                            {"llama", read_llama},
                                                            {"mistral", read_mistral},
                                                            {"mixtral", read_mixtral},
                                                            {"qwen2", read_qwen2},
                                                            {"qwen2_moe", read_qwen2_moe},
                                                            {"qwen3", read_qwen3},
                                                            {"qwen3_moe", read_qwen3_moe}});

const ModelFamily& family_of(const ConfigReader& reader) {
  if (reader.has_value("text_config")) {
    reader.reject(
        "describes a model of several parts, with its language model under text_config; to plan "
        "that part, save text_config as a file of its own");
  }
  // The second is how MLX writes it.
  for (const char* key : {"quantization_config", "quantization"}) {
    if (!reader.has_value(key)) continue;
    reader.reject(
        "has {}, but only a model of floats can be planned; to plan it so, remove that key", key);
  }
  if (!reader.has_value("model_type"))
    reader.reject("has no model_type, so it is not a model's config.json");
  const std::string type = reader.text("model_type", "");
  std::vector<std::string_view> known;
  for (const ModelFamily& family : kModelFamilies) {
    if (family.model_type == type) return family;
    known.push_back(family.model_type);
  }
  reader.reject(
      "has the model_type \"{:.60}\", but the known ones are {}; give the model's safetensors "
      "files instead",
      type, detail::join(known));
}

}  // namespace

bool is_config_file(const std::filesystem::path& path) {
  if ((path.extension() != ".json" && path.extension() != ".JSON") ||
      path.filename().string().find(".index.") != std::string::npos)
    return false;
  const detail::File file(path);
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 1 << 16));
  return start.find("\"weight_map\"") == std::string::npos;
}

ModelConfig read_model_config(const std::filesystem::path& path) {
  ConfigReader reader(path);
  ModelConfig config = family_of(reader).read(reader);
  if (config.experts.count > 0 && config.experts.per_token > config.experts.count) {
    reader.reject("has {} experts, but num_experts_per_tok is {}", config.experts.count,
                  config.experts.per_token);
  }
  config.defaults = std::move(reader.defaults);
  return config;
}

}  // namespace meshard::tools
