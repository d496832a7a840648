#include "weights.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bad_input.hpp"

namespace gpt2 {
namespace {

constexpr std::string_view kTable = "wte.weight";
constexpr std::string_view kHead = "lm_head.weight";

/// Anything can be loaded into that says which boxes of which tensors it wants, and where to.
struct Entries final : meshard::Stateful {
  std::vector<meshard::StateEntry> state_entries() override { return list; }

  std::vector<meshard::StateEntry> list;
};

// A state dict names what to load. Each rank reads only the bytes of its own boxes, and casts them
// on the way.
meshard::LoadReport load_into(meshard::Stateful& owner, const std::filesystem::path& folder,
                              const meshard::Group& group, const meshard::LoadOptions& options) {
  meshard::StateDict state(group);
  state.add("model", owner);
  return meshard::load(state, folder, options);
}

std::string_view without_prefix(std::string_view name) {
  constexpr std::string_view kPrefix = "transformer.";
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

/// A stored head that is not the table's copy is another model than config.json describes.
void check_head_is_tied(meshard::Fsdp& fsdp, const std::filesystem::path& folder,
                        const meshard::Group& group) {
  meshard::StateEntry head = fsdp.state_entries().front();
  std::vector<float> table(head.data.count());
  meshard::cast(head.data, table);
  std::vector<float> values(table.size());
  head.name = kHead;
  head.data = values;
  Entries entries;
  entries.list = {head};
  load_into(entries, folder, group, {.strict = false});

  int differing = std::equal(values.begin(), values.end(), table.begin()) ? 0 : 1;
  group.all_reduce({&differing, 1}, {&differing, 1});
  if (differing > 0) {
    bad_input(
        "{} holds an {} that differs from {}; set tie_word_embeddings to false in config.json",
        folder.string(), kHead, kTable);
  }
}

}  // namespace

void load_weights(meshard::Fsdp& fsdp, const Config& config, const std::filesystem::path& folder,
                  const meshard::Group& group) {
  // Loading into nothing checks the files, and lists their names. A tied table may be stored under
  // the embeddings' name, the head's, or both.
  Entries nothing;
  const std::vector stored = load_into(nothing, folder, group, {.strict = false}).unexpected;
  const bool has_table = std::ranges::count(stored, kTable, without_prefix) > 0;
  const bool has_head = std::ranges::count(stored, kHead) > 0;

  const auto rename = [&](std::string_view name) -> std::optional<std::string> {
    // Older checkpoints hold the attention mask.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) return std::nullopt;
    if (name != kHead || !config.tied_head) return std::string(without_prefix(name));
    return has_table ? std::nullopt : std::optional<std::string>(kTable);
  };
  try {
    load_into(fsdp, folder, group, {.rename = rename});
  } catch (const meshard::Error& error) {
    if (error.code() != meshard::ErrorCode::bad_file) throw;
    bad_input("the weights do not fit the GPT-2 that config.json describes: {}", error.what());
  }
  if (config.tied_head && has_table && has_head) check_head_is_tied(fsdp, folder, group);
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
