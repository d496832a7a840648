#include "checkpoint/files/steps.hpp"
#include "checkpoint/save.hpp"

namespace meshard {
namespace detail {
namespace {

Chores chores_of(const std::filesystem::path& series, const SeriesOptions& options,
                 std::int64_t step) {
  Chores chores{.before = [series, step](const Log& log) {
    recover_steps(series, log);
    set_aside_if_damaged(series / name_of_step(step), log);
  }};
  if (const int keep = options.keep.value_or(0); keep > 0) {
    // The application may change its working folder while a thread saves.
    chores.after = [series = std::filesystem::absolute(series), step, keep](const Log& log) {
      prune_steps(series, step, keep, log);
    };
  }
  return chores;
}

}  // namespace
}  // namespace detail

using detail::Access;

namespace {

std::filesystem::path path_on_all(const Series& series, const StateDict& state, std::int64_t step) {
  std::filesystem::path path;
  Access::state(state).ranks().setup().all_or_none("naming a step",
                                                   [&] { path = series.path_of(step); });
  return path;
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
  constexpr std::string_view kWhat = "finding the newest checkpoint";
  detail::GroupState& ranks = Access::state(group);
  ranks.finish_errand();
  std::int64_t step = -1;
  ranks.setup().all_or_none(kWhat, [&] {
    if (group.rank() != 0) return;
    const std::vector steps = detail::complete_steps(folder_, ranks.runtime().log(), INT64_MAX, 1);
    if (!steps.empty()) step = steps[0];
  });
  step = static_cast<std::int64_t>(ranks.setup().gather(kWhat, step)[0]);
  return step >= 0 ? std::optional(step) : std::nullopt;
}

void Series::save(const StateDict& state, std::int64_t step, const SaveOptions& options) const {
  detail::save_now(Access::state(state), path_on_all(*this, state, step), options,
                   detail::chores_of(folder_, options_, step));
}

PendingSave Series::save_async(const StateDict& state, std::int64_t step,
                               const SaveOptions& options) const {
  return detail::save_later(Access::state(state), path_on_all(*this, state, step), options,
                            detail::chores_of(folder_, options_, step));
}

}  // namespace meshard
