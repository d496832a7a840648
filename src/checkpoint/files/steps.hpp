#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/log.hpp"

// A series on disk: a folder of checkpoints named step-N.

namespace meshard::detail {

std::string name_of_step(std::int64_t step);
std::optional<std::int64_t> step_of(const std::string& name);

/// Those with a sound manifest, all its files, and those of tensors at their sizes: at most so
/// many, from `highest` down. One that cannot be read, or is of a newer format, is an error.
std::vector<std::int64_t> complete_steps(const std::filesystem::path& series, const Log& log,
                                         std::int64_t highest, std::size_t most = SIZE_MAX);

/// Clears what crashed saves of any step have left.
void recover_steps(const std::filesystem::path& series, const Log& log);

/// Keeps this many complete steps up to `saved`, and all later ones.
void prune_steps(const std::filesystem::path& series, std::int64_t saved, int keep, const Log& log);

}  // namespace meshard::detail
