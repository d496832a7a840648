#include "config.hpp"

#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>

#include "bad_input.hpp"
#include "input_file.hpp"

namespace gpt2 {
namespace {

using Json = nlohmann::json;

constexpr int kLargestSize = 1 << 24;
constexpr int kMostLayers = 4096;
constexpr int kDeepestConfig = 32;
constexpr std::size_t kLongestConfig = std::size_t{1} << 20;

/// The keys of a config.json. As in transformers, one that is left out has GPT-2's own value.
class Fields {
 public:
  Fields(const std::string& text, std::string origin) : path_(std::move(origin)) {
    try {
      // Copying or printing deep JSON recurses.
      json_ = Json::parse(text, [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
        if (depth > kDeepestConfig)
          bad_input("{} has JSON nested over {} deep", path_, kDeepestConfig);
        return true;
      });
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      bad_input("{} has broken JSON: {:.200}", path_, cause.substr(cause.find("] ") + 2));
    }
    if (!json_.is_object()) bad_input("{} has JSON that is not an object", path_);
  }

  [[nodiscard]] int size(const char* key, int fallback, int largest = kLargestSize) const {
    const Json* value = find(key);
    if (value == nullptr) return fallback;
    if (!value->is_number_integer() || *value < 1 || *value > largest) {
      reject(key, fmt::format("a whole number from 1 to {}", largest));
    }
    return value->get<int>();
  }

  /// transformers knows some keys by a second name, which wins.
  [[nodiscard]] const char* either(const char* key, const char* alias) const {
    return find(alias) != nullptr ? alias : key;
  }

  [[nodiscard]] float positive(const char* key, float fallback) const {
    const Json* value = find(key);
    if (value == nullptr) return fallback;
    if (!value->is_number() || *value <= 0) reject(key, "a number above 0");
    return value->get<float>();
  }

  [[nodiscard]] bool flag(const char* key, bool fallback) const {
    const Json* value = find(key);
    if (value == nullptr) return fallback;
    if (!value->is_boolean()) reject(key, "true or false");
    return value->get<bool>();
  }

  /// For keys whose other values would be another model, which must not train in silence.
  void require(const char* key, const Json& allowed) const {
    const Json* value = find(key);
    if (value != nullptr && std::find(allowed.begin(), allowed.end(), *value) == allowed.end()) {
      reject(key, allowed.front().dump() + " for this trainer");
    }
  }

  [[nodiscard]] std::string text() const { return json_.dump(); }

 private:
  [[nodiscard]] const Json* find(const char* key) const {
    const auto found = json_.find(key);
    return found == json_.end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void reject(const char* key, const std::string& expected) const {
    const Json& value = json_.at(key);
    bad_input("{}: {} is {:.100}, but must be {}", path_, key,
              value.is_structured() ? std::string("an ") + value.type_name() : value.dump(),
              expected);
  }

  std::string path_;
  Json json_;
};

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  std::error_code error;
  if (!std::filesystem::is_directory(folder, error)) {
    bad_input("--weights {}: {}; give a folder with config.json and model.safetensors",
              folder.string(), error ? error.message() : "this is not a folder");
  }
  const std::filesystem::path path = folder / "config.json";
  std::ifstream file = open_input(path);
  if (file_size(path) > kLongestConfig)
    bad_input("{} has over {} bytes, too many for a config", path.string(), kLongestConfig);
  return parse_config({std::istreambuf_iterator(file), {}}, path.string());
}

Config parse_config(const std::string& text, const std::string& origin) {
  const Fields fields(text, origin);
  fields.require("model_type", Json::array({"gpt2"}));
  fields.require("activation_function",
                 Json::array({"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}));
  fields.require("add_cross_attention", Json::array({false}));

  const int width = fields.size(fields.either("n_embd", "hidden_size"), 768);
  const Config config{
      .vocabulary = fields.size("vocab_size", 50257),
      .positions = fields.size(fields.either("n_positions", "max_position_embeddings"), 1024),
      .width = width,
      .hidden = fields.size("n_inner", 4 * width),
      .heads = fields.size(fields.either("n_head", "num_attention_heads"), 12),
      .layers = fields.size(fields.either("n_layer", "num_hidden_layers"), 12, kMostLayers),
      .norm_epsilon = fields.positive("layer_norm_epsilon", 1e-5F),
      .scale_attention = fields.flag("scale_attn_weights", true),
      .scale_attention_by_layer = fields.flag("scale_attn_by_inverse_layer_idx", false),
      .tied_head = fields.flag("tie_word_embeddings", true),
      .json = fields.text()};
  if (config.width % config.heads != 0) {
    bad_input("{}: n_embd {} cannot be divided among n_head {}", origin, config.width,
              config.heads);
  }
  return config;
}

std::string config_text(const Config& config) {
  Json json = config.json.empty()
                  ? Json{{"vocab_size", config.vocabulary}, {"n_positions", config.positions},
                         {"n_embd", config.width},          {"n_inner", config.hidden},
                         {"n_head", config.heads},          {"n_layer", config.layers},
                         {"bos_token_id", nullptr},         {"eos_token_id", nullptr}}
                  : Json::parse(config.json);
  json["model_type"] = "gpt2";
  json["architectures"] = Json::array({"GPT2LMHeadModel"});
  // Or transformers would round the trained weights to the dtype of those that it began with.
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
  }
  return json.dump(2) + "\n";
}

}  // namespace gpt2
