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

/// From the highest down, in any condition. An empty folder is none.
std::vector<std::int64_t> steps_in(const std::filesystem::path& series);

/// The highest step up to `highest` that is complete and has finite weights. It logs those that it
/// passes over. One that cannot be read, or is of a newer format, is an error.
std::optional<std::int64_t> newest_sound_step(const std::filesystem::path& series,
                                              std::int64_t highest, const Log& log);

/// Once no step has turned out sound: throws if the folder holds an earlier run's work, which a
/// program that started afresh would overwrite or ignore. `damage` is what a load has found.
void refuse_fresh_start(const std::filesystem::path& series, const std::string& damage);

/// Throws if the step's save has rounded one of these sections to a narrower dtype.
void refuse_narrowed_step(const std::filesystem::path& series, std::int64_t step,
                          const std::vector<std::string>& sections);

/// Logs a tensor that is not finite in this step, but is in an older one.
void report_lost_values(const std::filesystem::path& series, std::int64_t step, const Log& log);

/// So that a save to this step does not replace what may still be repaired.
void set_aside_if_incomplete(const std::filesystem::path& series, std::int64_t step,
                             const Log& log);

/// For a step whose data did not load, which would otherwise count among those that are kept.
/// If it cannot be renamed, that is only logged.
void set_aside_damaged(const std::filesystem::path& series, std::int64_t step, const Log& log);

/// Before the finished folder `staging` becomes this step. Sets aside the steps above it, which
/// belong to a line of training that was given up, and the step itself if it has better values.
void make_way_for(const std::filesystem::path& series, std::int64_t step,
                  const std::filesystem::path& staging, const Log& log);

/// Clears what crashed saves of any step have left.
void recover_steps(const std::filesystem::path& series, const Log& log);

/// Deletes complete steps before `saved`, but keeps this many sound ones, and for each tensor the
/// newest in which it is finite. If the weights of `saved` are not finite, it deletes none.
void prune_steps(const std::filesystem::path& series, std::int64_t saved, int keep, const Log& log);

}  // namespace meshard::detail
