#pragma once

#include <meshard/meshard.hpp>

#include <filesystem>

#include "config.hpp"

namespace gpt2 {

/// Collective. Refuses a folder whose weights have other sizes than the config, before memory of
/// those sizes is allocated.
void check_sizes(const Config& config, const std::filesystem::path& folder,
                 const meshard::Group& group);

/// Collective. Fills this rank's shards from a Hugging Face folder.
void load_weights(meshard::Fsdp& fsdp, const std::filesystem::path& folder,
                  const meshard::Group& group);

/// Fills this rank's shards at random. The model is the same on any number of ranks.
void randomize_weights(meshard::Fsdp& fsdp);

}  // namespace gpt2
