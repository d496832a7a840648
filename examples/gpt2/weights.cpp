#include "weights.hpp"

#include <optional>
#include <string>

#include "bad_input.hpp"

namespace gpt2 {

// Each rank reads only the bytes of its own boxes, and casts them on the way.
void load_weights(meshard::Fsdp& fsdp, const std::filesystem::path& folder,
                  const meshard::Group& group) {
  const auto rename = [](std::string_view name) -> std::optional<std::string> {
    // Older checkpoints hold the attention mask, and have no prefix.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) return std::nullopt;
    const bool is_full = name.starts_with("transformer.") || name == "lm_head.weight";
    return (is_full ? "" : "transformer.") + std::string(name);
  };
  meshard::StateDict state(group);
  state.add("model", fsdp);
  try {
    meshard::load(state, folder, {.rename = rename});
  } catch (const meshard::Error& error) {
    if (error.code() != meshard::ErrorCode::bad_file) throw;
    const bool is_untied = std::string_view(error.what()).find("ties them") != std::string::npos;
    bad_input("the weights do not fit the GPT-2 that config.json describes: {}{}", error.what(),
              is_untied ? "; set tie_word_embeddings to false there" : "");
  }
}

// Each rank fills only its own piece, and the values are the same on any mesh.
void randomize_weights(meshard::Fsdp& fsdp) {
  int seed = 0;
  for (const meshard::Param& param : fsdp.params()) {
    if (param.shape().size() == 2) {
      param.fill_normal(++seed, 0, 0.02);
    } else if (param.name().ends_with(".weight")) {
      param.fill([](meshard::Index /*at*/) { return 1; });
    }
  }
}

}  // namespace gpt2
