#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace meshard::tools {

/// The sizes of a causal language model, as a Hugging Face config.json gives them.
struct ModelConfig {
  struct Experts {
    std::int64_t count = 0;
    std::int64_t per_token = 0;
    std::int64_t intermediate = 0;
    std::optional<std::int64_t> shared_intermediate{};  ///< Of an expert that all tokens pass.
    int step = 1;                                       ///< Every so many layers has experts.
    std::set<int> dense_layers{};                       ///< These have none, whatever the step.
  };

  /// GPT-2 has LayerNorm, learned positions and a plain MLP. All other families are built like
  /// Llama, with RMSNorm, rotary positions and a gated MLP.
  bool is_gpt2 = false;
  int layers = 0;
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  bool ties_embedding = false;

  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  bool has_qk_norm = false;
  Experts experts{};

  // Of GPT-2 only.
  std::int64_t positions = 0;
  bool has_dropout = false;
  bool has_unfused_gelu = false;

  /// Each size that the file left out, with the family's default, as in "vocab_size 32000".
  std::vector<std::string> defaults{};

  [[nodiscard]] bool has_experts(int layer) const {
    return experts.count > 0 && (layer + 1) % experts.step == 0 &&
           !experts.dense_layers.contains(layer);
  }
};

/// Whether the path is a JSON file, and no index of safetensors files.
bool is_config_file(const std::filesystem::path& path);

/// Keys that are absent take the defaults of transformers. Errors name the file and the key.
ModelConfig read_model_config(const std::filesystem::path& path);

}  // namespace meshard::tools
