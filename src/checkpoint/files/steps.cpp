#include "checkpoint/files/steps.hpp"

#include <set>

#include "checkpoint/files/file.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kStepPrefix = "step-";

bool is_complete(const std::filesystem::path& folder, const Log& log) {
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
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_file) throw;
    log.write(LogLevel::warn, "{} is passed over: {}", folder.string(), error.what());
    return false;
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

std::vector<std::int64_t> complete_steps(const std::filesystem::path& series, const Log& log,
                                         std::int64_t highest, std::size_t most) {
  if (!is_listed(series)) return {};
  std::set<std::int64_t, std::greater<>> named;
  for (const std::string& name : list_folder(series)) {
    const bool is_aside = name.ends_with("-old");
    const std::optional step = step_of(is_aside ? owner_of_debris(name).value_or("") : name);
    if (step && *step <= highest) named.insert(*step);
  }
  std::vector<std::int64_t> steps;
  for (const std::int64_t step : named) {
    if (steps.size() == most) break;
    if (is_complete(folder_to_read(series / name_of_step(step)), log)) steps.push_back(step);
  }
  return steps;
}

void recover_steps(const std::filesystem::path& series, const Log& log) {
  if (!is_listed(series)) return;
  for (const std::string& name : list_folder(series)) {
    const std::string owner = owner_of_debris(name).value_or("");
    if (step_of(owner)) recover(series / owner, log);
  }
}

void prune_steps(const std::filesystem::path& series, std::int64_t saved, int keep,
                 const Log& log) {
  try {
    const std::vector steps = complete_steps(series, log, saved);
    for (std::size_t index = keep; index < steps.size(); ++index) {
      remove_checkpoint(series / name_of_step(steps[index]), log);
    }
  } catch (const Error& error) {
    log.write(LogLevel::warn, "old steps are kept: {}", error.what());
  }
}

}  // namespace meshard::detail
