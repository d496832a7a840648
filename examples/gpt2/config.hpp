#pragma once

#include <filesystem>
#include <string>

namespace gpt2 {

/// A GPT-2's architecture. The defaults are the small built-in model, whose tokens are bytes.
struct Config {
  int vocabulary = 256;
  int positions = 64;
  int width = 96;
  int hidden = 384;  ///< The MLP's width.
  int heads = 4;
  int layers = 3;
  float norm_epsilon = 1e-5F;
  bool scale_attention = true;
  bool scale_attention_by_layer = false;
  bool tied_head = true;
  std::string json{};  ///< The file that it came from, if any.
};

/// Reads config.json in a Hugging Face folder.
Config read_config(const std::filesystem::path& folder);

/// The same for the text of such a file. Errors name its `origin`.
Config parse_config(const std::string& text, const std::string& origin);

/// A config.json with which transformers opens the trained model.
std::string config_text(const Config& config);

}  // namespace gpt2
