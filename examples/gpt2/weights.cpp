#include "weights.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "bad_input.hpp"

namespace gpt2 {

namespace {

std::optional<std::string> name_in_model(std::string_view stored) {
  // Older checkpoints hold the attention mask, and have no prefix.
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return std::nullopt;
  const bool is_full = stored.starts_with("transformer.") || stored == "lm_head.weight";
  return (is_full ? "" : "transformer.") + std::string(stored);
}

void load_model(meshard::Stateful& model, const std::filesystem::path& folder,
                const meshard::Group& group,
                const std::function<bool(std::string_view)>& filter = {}) {
  meshard::StateDict state(group);
  state.add("model", model);
  try {
    meshard::load(state, folder, {.rename = name_in_model, .filter = filter});
  } catch (const meshard::Error& error) {
    if (error.code() != meshard::ErrorCode::bad_file) throw;
    const bool is_untied = std::string_view(error.what()).find("ties them") != std::string::npos;
    bad_input("the weights do not fit the GPT-2 that config.json describes: {}{}", error.what(),
              is_untied ? "; set tie_word_embeddings to false there" : "");
  }
}

/// The tensors that show all of a config's sizes. No rank holds any part of them, so a load only
/// checks their names and shapes.
class Sizes final : public meshard::Stateful {
 public:
  explicit Sizes(const Config& config) {
    add("transformer.wte.weight", {config.vocabulary, config.width});
    if (config.tied_head) entries_[0].aliases = {"lm_head.weight"};
    add("transformer.wpe.weight", {config.positions, config.width});
    add(fmt::format("transformer.h.{}.mlp.c_fc.weight", config.layers - 1),
        {config.width, config.hidden});
  }

  std::vector<meshard::StateEntry> state_entries() override { return entries_; }

  [[nodiscard]] bool has(std::string_view name) const {
    return std::ranges::any_of(entries_, [&](const meshard::StateEntry& entry) {
      return entry.name == name || std::ranges::count(entry.aliases, name) > 0;
    });
  }

 private:
  void add(const std::string& name, const meshard::Shape& shape) {
    entries_.push_back({name, shape, {}, {nullptr, 0, meshard::DType::f32}});
  }

  std::vector<meshard::StateEntry> entries_;
};

}  // namespace

void check_sizes(const Config& config, const std::filesystem::path& folder,
                 const meshard::Group& group) {
  Sizes sizes(config);
  load_model(sizes, folder, group, [&](std::string_view name) { return sizes.has(name); });
}

// Each rank reads only the bytes of its own boxes, and casts them on the way.
void load_weights(meshard::Fsdp& fsdp, const std::filesystem::path& folder,
                  const meshard::Group& group) {
  load_model(fsdp, folder, group);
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
