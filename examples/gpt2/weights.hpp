#pragma once

#include <meshard/meshard.hpp>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "config.hpp"

namespace gpt2 {

/// The model's name for a tensor of a Hugging Face checkpoint; nothing if it is no parameter.
std::optional<std::string> parameter_name(std::string_view stored, const Config& config);

/// Collective. Fills this rank's shards from a Hugging Face folder.
void load_weights(meshard::Fsdp& fsdp, const Config& config, const std::filesystem::path& folder,
                  const meshard::Group& group);

/// Fills this rank's shards at random. The model is the same on any number of ranks.
void randomize_weights(meshard::Fsdp& fsdp);

}  // namespace gpt2
