#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/steps.hpp"
#include "checkpoint/files/verify.hpp"
#include "checkpoint/inventory.hpp"
#include "checkpoint/save.hpp"

namespace meshard {
namespace detail {
namespace {

Chores chores_of(const std::filesystem::path& folder, const SeriesOptions& options,
                 std::int64_t step) {
  // The application may change its working folder while a thread saves.
  const std::filesystem::path series = std::filesystem::absolute(folder);
  Chores chores;
  chores.before = [=](const Log& log) {
    recover_steps(series, log);
    set_aside_if_incomplete(series, step, log);
  };
  // Not sooner, so that a save that fails to write leaves the series as it was.
  chores.before_commit = [=](const Log& log, const std::filesystem::path& staging) {
    make_way_for(series, step, staging, log);
  };
  if (const int keep = options.keep.value_or(0); keep > 0) {
    chores.after_commit = [=](const Log& log) { prune_steps(series, step, keep, log); };
  }
  return chores;
}

/// Collective. The newest sound step up to `highest`. `damage` is why a later one did not load.
std::optional<std::int64_t> find_step(Communicator& ranks, const std::filesystem::path& series,
                                      std::int64_t highest, const std::string& damage) {
  constexpr std::string_view kWhat = "finding the newest checkpoint";
  ranks.finish_pending_operation();
  std::int64_t step = -1;
  ranks.bootstrap().all_or_none(kWhat, [&] {
    if (ranks.members().self != 0) return;
    step = newest_sound_step(series, highest, ranks.environment().log()).value_or(-1);
    if (step < 0) refuse_fresh_start(series, damage);
  });
  step = static_cast<std::int64_t>(ranks.bootstrap().broadcast_number(kWhat, step, 0));
  return step >= 0 ? std::optional(step) : std::nullopt;
}

/// Collective, once `step` has loaded in place of the later, `damaged` ones.
void tidy_after_resume(Communicator& ranks, const std::filesystem::path& series, std::int64_t step,
                       const std::vector<std::int64_t>& damaged) {
  ranks.bootstrap().all_or_none("ending a resume", [&] {
    if (ranks.members().self != 0) return;
    for (const std::int64_t each : damaged)
      set_aside_damaged(series, each, ranks.environment().log());
    report_lost_values(series, step, ranks.environment().log());
  });
}

/// Collective.
void check_not_narrowed(const Contents& contents, const std::filesystem::path& series,
                        std::int64_t step) {
  const std::vector sections = all_sections(contents);
  contents.ranks().bootstrap().all_or_none("checking a step's precision", [&] {
    if (contents.group.rank() == 0) refuse_narrowed_step(series, step, sections);
  });
}

/// Collective. Reads all of a checkpoint's tensors and settings.
bool has_damaged_data(Communicator& ranks, const std::filesystem::path& path) {
  try {
    ranks.bootstrap().all_or_none("looking for damage in a checkpoint", [&] {
      check_assigned_blocks(folder_to_read(path), ranks.members().self, ranks.members().size());
    });
    return false;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_file) throw;
    return true;
  }
}

}  // namespace
}  // namespace detail

using detail::Access;

namespace {

/// Collective. Checks what only a series refuses, and returns the step's path.
std::filesystem::path path_to_save(const Series& series, const SeriesOptions& of_series,
                                   const StateDict& state, std::int64_t step,
                                   const SaveOptions& options) {
  std::filesystem::path path;
  Access::state(state).ranks().bootstrap().all_or_none("naming a step", [&] {
    path = series.path_of(step);
    if (options.narrow.empty() || of_series.allow_narrowing) return;
    detail::refuse(
        "{} cannot be narrowed, since a run that resumed from it would continue from "
        "rounded values; export with a plain save, or set allow_narrowing",
        path.string());
  });
  return path;
}

template <class Options>
Options with_mappings_of(const SeriesOptions& of_series, Options options) {
  options.mappings.insert(options.mappings.end(), of_series.mappings.begin(),
                          of_series.mappings.end());
  return options;
}

}  // namespace

Series::Series(std::filesystem::path folder, const SeriesOptions& options)
    : folder_(std::move(folder)), options_(options) {
  if (folder_.empty()) detail::refuse("the path of a series is empty");
  if (const int keep = options.keep.value_or(1); keep < 1) {
    detail::refuse("a series must keep at least 1 step, not {}", keep);
  }
}

std::filesystem::path Series::path_of(std::int64_t step) const {
  if (step < 0) detail::refuse("the step is {}, but must be 0 or more", step);
  return folder_ / detail::name_of_step(step);
}

std::optional<std::int64_t> Series::newest(const Group& group) const {
  return detail::find_step(Access::state(group), folder_, INT64_MAX, {});
}

std::optional<std::int64_t> Series::resume(const StateDict& state, const LoadOptions& options,
                                           LoadReport* report) const {
  detail::Communicator& ranks = Access::state(state).ranks();
  // An older step overwrites all that a damaged one has left, unless it may lack some names.
  LoadOptions careful = with_mappings_of(options_, options);
  careful.verify_first = options.verify_first || !options.strict;
  std::string damage;
  std::vector<std::int64_t> damaged;
  for (std::int64_t highest = INT64_MAX;;) {
    const std::optional step = detail::find_step(ranks, folder_, highest, damage);
    if (!step) return std::nullopt;
    try {
      if (!options_.allow_narrowing)
        detail::check_not_narrowed(Access::state(state), folder_, *step);
      LoadReport loaded = load(state, path_of(*step), careful);
      if (report != nullptr) *report = std::move(loaded);
      detail::tidy_after_resume(ranks, folder_, *step, damaged);
      return step;
    } catch (const Error& error) {
      const std::string_view message = error.what();
      const std::string_view cause = message.substr(0, message.rfind("; the state "));
      // A sound step that does not fit the state is the program's fault. Going back would hide it.
      if (error.code() != ErrorCode::bad_file || !detail::has_damaged_data(ranks, path_of(*step))) {
        if (damage.empty()) throw;
        detail::fail(error.code(), "{}; before that, a later step did not load: {}", cause, damage);
      }
      if (ranks.members().self == 0) {
        ranks.environment().log().write(LogLevel::warn, "{} is passed over: {}",
                                        path_of(*step).string(), cause);
      }
      if (damage.empty()) damage = message;
      damaged.push_back(*step);
    }
    highest = *step - 1;
  }
}

void Series::save(const StateDict& state, std::int64_t step, const SaveOptions& options) const {
  detail::save_now(Access::state(state), path_to_save(*this, options_, state, step, options),
                   with_mappings_of(options_, options), detail::chores_of(folder_, options_, step));
}

PendingSave Series::save_async(const StateDict& state, std::int64_t step,
                               const SaveOptions& options) const {
  return detail::save_later(
      Access::state(state), path_to_save(*this, options_, state, step, options),
      with_mappings_of(options_, options), detail::chores_of(folder_, options_, step));
}

}  // namespace meshard
