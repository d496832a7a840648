#include "checkpoint/files/steps.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/files/file.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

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

Condition examine(const fs::path& series, std::int64_t step) {
  const fs::path folder = folder_to_read(series / name_of_step(step));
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
      if (name.find(".safetensors") != std::string::npos) check_size(folder, manifest, name);
    }
    for (const auto& [section, listed] : manifest.sections) {
      for (const std::string& name : listed.not_finite) condition.not_finite.emplace(section, name);
      if (listed.diverged.empty()) continue;
      condition.diverged =
          format_printable("its parameter \"{}\" is not finite", listed.diverged[0]);
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_file) throw;
    condition.incomplete = error.what();
  }
  return condition;
}

/// From the highest down, in any condition. An empty folder is none.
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

void prune_or_throw(const fs::path& series, std::int64_t saved, int keep, const Log& log) {
  const Condition newest = examine(series, saved);
  if (!newest.fault().empty()) {
    log.write(LogLevel::warn, "no step is deleted behind {}: {}",
              (series / name_of_step(saved)).string(), newest.fault());
    return;
  }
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

void refuse_unsound_steps(const fs::path& series, const std::string& damage) {
  const std::vector steps = steps_in(series);
  if (steps.empty()) return;
  const Condition newest = examine(series, steps[0]);
  fail(ErrorCode::bad_file,
       "{} has {}, but none is sound; of {}: {}; repair one, or move the folder away to start "
       "afresh",
       series.string(), counted(steps.size(), "step"), name_of_step(steps[0]),
       newest.fault().empty() ? damage : newest.fault());
}

void set_aside_if_incomplete(const fs::path& series, std::int64_t step, const Log& log) {
  const fs::path folder = series / name_of_step(step);
  if (!is_listed(folder / kManifestName)) return;
  const Condition condition = examine(series, step);
  if (condition.incomplete.empty()) return;
  const fs::path aside = set_aside(folder, "damaged");
  log.write(LogLevel::warn, "{} is now {}: {}", folder.string(), aside.string(),
            condition.incomplete);
}

void set_aside_later_steps(const fs::path& series, std::int64_t step, const Log& log) {
  for (const std::int64_t later : steps_in(series)) {
    const fs::path folder = series / name_of_step(later);
    if (later <= step || !is_listed(folder / kManifestName)) continue;
    const fs::path aside = set_aside(folder, "abandoned");
    log.write(LogLevel::warn, "{} is now {}, because training went back to step {}",
              folder.string(), aside.string(), step);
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
