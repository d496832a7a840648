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

/// The highest step up to `highest` that is complete and has finite weights. It logs those that it
/// passes over. One that cannot be read, or is of a newer format, is an error.
std::optional<std::int64_t> newest_sound_step(const std::filesystem::path& series,
                                              std::int64_t highest, const Log& log);

/// Once no step has turned out sound: throws if there are any, since a program that started afresh
/// would overwrite them. `damage` is what was found in the data of the highest, if anything.
void refuse_unsound_steps(const std::filesystem::path& series, const std::string& damage);

/// So that a save to this step does not replace what may still be repaired.
void set_aside_if_incomplete(const std::filesystem::path& series, std::int64_t step,
                             const Log& log);

/// Those above `step` belong to a line of training that was given up.
void set_aside_later_steps(const std::filesystem::path& series, std::int64_t step, const Log& log);

/// Clears what crashed saves of any step have left.
void recover_steps(const std::filesystem::path& series, const Log& log);

/// Deletes complete steps before `saved`, but keeps this many sound ones, and for each tensor the
/// newest in which it is finite. If the weights of `saved` are not finite, it deletes none.
void prune_steps(const std::filesystem::path& series, std::int64_t saved, int keep, const Log& log);

}  // namespace meshard::detail
