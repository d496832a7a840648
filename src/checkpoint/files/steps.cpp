#include "checkpoint/files/steps.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/files/file.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kAbandoned = "abandoned";
constexpr std::string_view kDamaged = "damaged";

/// What a step's manifest and the sizes of its files tell.
struct Condition {
  [[nodiscard]] const std::string& fault() const {
    return incomplete.empty() ? diverged : incomplete;
  }

  // Why the step is not sound, or else empty.
  std::string incomplete;
  std::string diverged;
  std::set<std::pair<std::string, std::string>> not_finite;  ///< Sections and names.
};

Condition examine(const fs::path& folder) {
  Condition condition;
  try {
    const auto need = [&](const std::string& name) {
      if (!is_listed(folder / name)) fail(ErrorCode::bad_file, "it has no {}", name);
    };
    need(kManifestName);
    const Manifest manifest = read_manifest(folder);
    for (const auto& [name, listed] : manifest.files) {
      need(name);
      // The application's files may have been edited.
      if (name.find(".safetensors") != std::string::npos || name == kSettingsName)
        check_size(folder, manifest, name);
    }
    for (const auto& [section, listed] : manifest.sections) {
      for (const std::string& name : listed.not_finite) condition.not_finite.emplace(section, name);
    }
    if (const std::string* name = manifest.first_diverged())
      condition.diverged = format_printable("its parameter \"{}\" is not finite", *name);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_file) throw;
    condition.incomplete = error.what();
  }
  return condition;
}

Condition examine(const fs::path& series, std::int64_t step) {
  return examine(folder_to_read(series / name_of_step(step)));
}

void set_aside_because(const fs::path& folder, std::string_view reason, const std::string& cause,
                       const Log& log) {
  const fs::path aside = set_aside(folder, reason);
  log.write(LogLevel::warn, "{} is now {}, because {}", folder.string(), aside.string(), cause);
}

bool is_set_aside(const std::string& name) {
  const std::size_t dot = name.find('.');
  if (dot == std::string::npos || !step_of(name.substr(0, dot))) return false;
  const std::string_view reason = std::string_view(name).substr(dot + 1);
  return reason.starts_with(kAbandoned) || reason.starts_with(kDamaged);
}

/// Whether meshard wrote the folder, though it may have lost its manifest since.
bool is_our_own(const fs::path& folder) {
  if (is_listed(folder / kManifestName)) return true;
  try {
    return is_listed(folder) && lacks_its_manifest(read_catalog(folder, {}));
  } catch (const Error&) {
    return false;
  }
}

void prune_or_throw(const fs::path& series, std::int64_t saved, int keep, const Log& log) {
  const Condition newest = examine(series, saved);
  if (!newest.fault().empty()) return;
  int kept = 1;
  // The tensors that no step kept so far has finite values of.
  std::set lost = newest.not_finite;
  for (const std::int64_t step : steps_in(series)) {
    if (step >= saved) continue;
    const Condition older = examine(series, step);
    if (!older.incomplete.empty()) continue;
    const fs::path folder = series / name_of_step(step);
    const auto is_finite_there = [&](const auto& tensor) {
      return !older.not_finite.contains(tensor);
    };
    const auto saved_by_it =
        older.diverged.empty() ? std::ranges::find_if(lost, is_finite_there) : lost.end();
    if (kept < keep) {
      kept += older.diverged.empty() ? 1 : 0;
    } else if (saved_by_it != lost.end()) {
      log.write(LogLevel::warn, "{} is kept, as the last step in which \"{}\" is finite",
                folder.string(), saved_by_it->second);
    } else {
      remove_checkpoint(folder, log);
    }
    if (older.diverged.empty()) std::erase_if(lost, is_finite_there);
  }
}

}  // namespace

std::string name_of_step(std::int64_t step) { return fmt::format("{}{}", kStepPrefix, step); }

std::optional<std::int64_t> step_of(const std::string& name) {
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  const std::int64_t step =
      parse_number<std::int64_t>(name.substr(kStepPrefix.size())).value_or(-1);
  return step >= 0 && name == name_of_step(step) ? std::optional(step) : std::nullopt;
}

std::vector<std::int64_t> steps_in(const fs::path& series) {
  if (!is_listed(series)) return {};
  std::set<std::int64_t, std::greater<>> steps;
  for (const std::string& name : list_folder(series)) {
    const bool is_aside = name.ends_with("-old");
    const std::optional step = step_of(is_aside ? owner_of_debris(name).value_or("") : name);
    std::error_code ignored;
    if (step && !fs::is_empty(series / name, ignored)) steps.insert(*step);
  }
  return {steps.begin(), steps.end()};
}

std::optional<std::int64_t> newest_sound_step(const fs::path& series, std::int64_t highest,
                                              const Log& log) {
  for (const std::int64_t step : steps_in(series)) {
    if (step > highest) continue;
    const Condition condition = examine(series, step);
    if (condition.fault().empty()) return step;
    log.write(LogLevel::warn, "{} is passed over: {}", (series / name_of_step(step)).string(),
              condition.fault());
  }
  return std::nullopt;
}

void refuse_fresh_start(const fs::path& series, const std::string& damage) {
  if (!is_listed(series)) return;
  if (const std::vector steps = steps_in(series); !steps.empty()) {
    const std::string fault = examine(series, steps[0]).fault();
    fail(ErrorCode::bad_file,
         "{} has {}, but none is sound; of {}: {}{}{}; repair one, or move the folder away to "
         "start afresh",
         series.string(), counted(steps.size(), "step"), name_of_step(steps[0]), fault,
         fault.empty() || damage.empty() ? "" : "; ", damage);
  }
  for (const std::string& name : list_folder(series)) {
    if (name == kManifestName)
      refuse("{} is a checkpoint, not a series of them; use load", series.string());
    if (!is_set_aside(name)) continue;
    fail(ErrorCode::bad_file,
         "{} has no step, but {} was set aside in it; rename that back, or move the folder away to "
         "start afresh",
         series.string(), name);
  }
}

void refuse_narrowed_step(const fs::path& series, std::int64_t step,
                          const std::vector<std::string>& sections) {
  const fs::path folder = series / name_of_step(step);
  for (const auto& [name, section] : read_manifest(folder_to_read(folder)).sections) {
    if (section.narrowed.empty() || std::ranges::count(sections, name) == 0) continue;
    refuse(
        "{} was saved with its section \"{}\" narrowed to {}, so the run would continue from "
        "rounded values; move that step away, or set allow_narrowing; the state was not touched",
        folder.string(), name, section.narrowed);
  }
}

void report_lost_values(const fs::path& series, std::int64_t step, const Log& log) {
  const Condition resumed = examine(series, step);
  if (resumed.not_finite.empty()) return;
  for (const std::int64_t older : steps_in(series)) {
    if (older >= step) continue;
    const Condition condition = examine(series, older);
    const auto lost = std::ranges::find_if(resumed.not_finite, [&](const auto& tensor) {
      return !condition.not_finite.contains(tensor);
    });
    if (!condition.fault().empty() || lost == resumed.not_finite.end()) continue;
    log.write(LogLevel::warn, "\"{}\" is not finite in {}; it last was in {}", lost->second,
              (series / name_of_step(step)).string(), name_of_step(older));
    return;
  }
}

void set_aside_if_incomplete(const fs::path& series, std::int64_t step, const Log& log) {
  const fs::path folder = series / name_of_step(step);
  if (!is_our_own(folder)) return;
  const Condition condition = examine(series, step);
  if (!condition.incomplete.empty()) set_aside_because(folder, kDamaged, condition.incomplete, log);
}

void set_aside_damaged(const fs::path& series, std::int64_t step, const Log& log) {
  try {
    set_aside_because(series / name_of_step(step), kDamaged, "its data is damaged", log);
  } catch (const Error& error) {
    log.write(LogLevel::warn, "a damaged step keeps its name: {}", error.what());
  }
}

void make_way_for(const fs::path& series, std::int64_t step, const fs::path& staging,
                  const Log& log) {
  const Condition coming = examine(staging);
  const fs::path folder = series / name_of_step(step);
  if (!coming.fault().empty()) {
    log.write(LogLevel::warn,
              "{} will not be resumed, and no step is deleted or set aside for it: {}",
              folder.string(), coming.fault());
    return;
  }
  // From the lowest up, so that a crash in between leaves the head of the old line the newest.
  std::vector steps = steps_in(series);
  std::ranges::reverse(steps);
  for (const std::int64_t each : steps) {
    const fs::path other = series / name_of_step(each);
    if (each < step || !is_listed(other / kManifestName)) continue;
    if (each > step) {
      set_aside_because(other, kAbandoned, fmt::format("training went back to step {}", step), log);
    } else if (!std::ranges::includes(examine(other).not_finite, coming.not_finite)) {
      set_aside_because(other, kAbandoned, "it has finite values where the new save has none", log);
    }
  }
}

void recover_steps(const fs::path& series, const Log& log) {
  if (!is_listed(series)) return;
  for (const std::string& name : list_folder(series)) {
    const std::string owner = owner_of_debris(name).value_or("");
    if (step_of(owner)) recover(series / owner, log);
  }
}

void prune_steps(const fs::path& series, std::int64_t saved, int keep, const Log& log) {
  try {
    prune_or_throw(series, saved, keep, log);
  } catch (const Error& error) {
    log.write(LogLevel::warn, "old steps are kept: {}", error.what());
  }
}

}  // namespace meshard::detail
