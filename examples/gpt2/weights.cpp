#include "weights.hpp"

#include <cstdint>
#include <random>

namespace gpt2 {

std::optional<std::string> parameter_name(std::string_view stored, const Config& config) {
  constexpr std::string_view kPrefix = "transformer.";
  if (stored.starts_with(kPrefix)) stored.remove_prefix(kPrefix.size());
  // Older checkpoints hold the attention mask, and a second copy of a tied table.
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return std::nullopt;
  if (stored == "lm_head.weight" && config.tied_head) return std::nullopt;
  return std::string(stored);
}

// A state dict names what to load. Each rank reads only the bytes of its own shards, and casts
// them to f32 on the way.
void load_weights(meshard::Fsdp& fsdp, const Config& config, const std::filesystem::path& folder,
                  const meshard::Group& group) {
  meshard::StateDict state(group);
  state.add("model", fsdp);
  meshard::load(state, folder, {.rename = [&](std::string_view stored) {
                  return parameter_name(stored, config);
                }});
}

// Outside a pass, a parameter offers this rank's piece, and where that lies in the whole tensor.
void randomize_weights(meshard::Fsdp& fsdp) {
  constexpr float kRange = 0.035F;  // Uniform, with GPT-2's standard deviation of 0.02.
  std::uint32_t seed = 0;
  for (const meshard::Param& param : fsdp.params()) {
    const bool is_matrix = param.shape().size() == 2;
    const float constant = param.name().ends_with(".weight") ? 1 : 0;
    std::mt19937 random(++seed);
    random.discard(param.shard_offset());
    for (float& value : param.shard().as<float>()) {
      value = is_matrix ? kRange * ((static_cast<float>(random()) * 0x1p-31F) - 1) : constant;
    }
  }
  fsdp.invalidate();
}

}  // namespace gpt2
