#include <algorithm>

#include "capi/checkpoint_options.hpp"
#include "capi/handles.hpp"
#include "core/arithmetic.hpp"

using namespace meshard;
using namespace meshard::capi;

struct meshard_state {
  std::vector<std::shared_ptr<Stateful>> owners;
  StateDict dict;
  int rank;
  PendingSave pending{};
  LoadReport report{};
  std::vector<meshard_setting_difference> differences{};  ///< They point into the report.
};

struct meshard_listing {
  std::vector<TensorInfo> tensors;
  std::vector<meshard_tensor_info> infos{};  ///< They point into those.
};

namespace {

void add_owner(meshard_state* state, const char* section, std::shared_ptr<Stateful> owner) {
  Stateful& kept = *NEEDED(state)->owners.emplace_back(std::move(owner));
  state->dict.add(NEEDED(section), kept);
}

ExtraState extra_of(const meshard_extra_state& given) {
  ExtraState extra = {.get = {}, .set = {}, .per_rank = given.per_rank != 0};
  extra.get = [get = NEEDED(given.get), user = given.user] {
    const void* bytes = nullptr;
    size_t count = 0;
    run_callback("`get`", [&] { return get(&bytes, &count, user); });
    const std::span list = list_of(static_cast<const std::byte*>(bytes), count, "bytes");
    return Bytes(list.begin(), list.end());
  };
  if (given.set != nullptr) {
    extra.set = [given](const Bytes& bytes) {
      run_callback("`set`", [&] { return given.set(bytes.data(), bytes.size(), given.user); });
    };
  }
  if (given.set_of_rank != nullptr) {
    extra.set_all = [given](const std::map<int, Bytes>& all) {
      for (const auto& [rank, bytes] : all) {
        run_callback("`set_of_rank`", [&] {
          return given.set_of_rank(rank, bytes.data(), bytes.size(), given.user);
        });
      }
    };
  }
  return extra;
}

Rows rows_of(const std::string& name, const meshard_rows& given) {
  Rows rows = {dtype_of(given.dtype), shape_of(given.row_shape, given.row_ndim, "row_shape")};
  rows.get = [name, given, get = NEEDED(given.get), row_shape = rows.row_shape] {
    void* data = nullptr;
    int64_t count = 0;
    run_callback("`get`", [&] { return get(&data, &count, given.user); });
    const int64_t width = element_count(row_shape);
    const int64_t most = static_cast<int64_t>(detail::kMaxCount) / width;
    if (count < 0 || count > most)
      detail::refuse("the count of \"{}\" is {}, but must be from 0 to {}", name, count, most);
    return View(data, count * width, dtype_of(given.dtype), device_of(given.device));
  };
  rows.resize = [resize = NEEDED(given.resize), user = given.user](int64_t count) {
    run_callback("`resize`", [&] { return resize(count, user); });
  };
  return rows;
}

meshard_listing listing_of(const meshard_group* group, const std::filesystem::path& path) {
  meshard_listing listing{group != nullptr ? list_tensors(group_of(group), path)
                                           : list_tensors(path)};
  for (const TensorInfo& info : listing.tensors) {
    listing.infos.push_back({info.section.c_str(), info.name.c_str(), info.shape.data(),
                             info.shape.size(), info.dtype_name.c_str(),
                             info.dtype ? static_cast<int>(*info.dtype) + 1 : MESHARD_DTYPE_DEFAULT,
                             info.is_alias ? 1 : 0, info.local_rows});
  }
  return listing;
}

void keep_report(meshard_state& state, LoadReport report) {
  state.differences.clear();
  state.report = std::move(report);
  for (const SettingDifference& each : state.report.differing_settings)
    state.differences.push_back(
        {each.section.c_str(), each.name.c_str(), each.stored, each.present});
}

void load_into(meshard_state* state, const std::filesystem::path& path,
               const meshard_load_options* options) {
  const LoadOptions chosen = load_options(completed(options, MESHARD_LOAD_OPTIONS_INIT));
  keep_report(*NEEDED(state), {});
  keep_report(*state, load(state->dict, path, chosen));
}

const char* name_at(const std::vector<std::string>& names, size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

}  // namespace

meshard_status meshard_state_create(const meshard_group* group, meshard_state** state) {
  return guarded([&] {
    hand_out(state, "state",
             [&] { return meshard_state{{}, StateDict(group_of(group)), group->group.rank()}; });
  });
}

void meshard_state_destroy(meshard_state* state) { delete state; }

meshard_status meshard_state_add_model(meshard_state* state, const char* section,
                                       meshard_fsdp* model) {
  return guarded([&] { add_owner(state, section, NEEDED(model)->model); });
}

meshard_status meshard_state_add_optimizer(meshard_state* state, const char* section,
                                           meshard_optimizer* optimizer) {
  return guarded([&] { add_owner(state, section, NEEDED(optimizer)->optimizer); });
}

meshard_status meshard_state_add_param_state(meshard_state* state, const char* section,
                                             meshard_param_state* arrays) {
  return guarded([&] { add_owner(state, section, NEEDED(arrays)->state); });
}

meshard_status meshard_state_add_loss_scaler(meshard_state* state, const char* section,
                                             meshard_loss_scaler* scaler) {
  return guarded([&] { add_owner(state, section, NEEDED(scaler)->scaler); });
}

meshard_status meshard_state_add_tensor(meshard_state* state, const char* section, const char* name,
                                        const meshard_tensor* tensor) {
  return guarded(
      [&] { NEEDED(state)->dict.add(NEEDED(section), NEEDED(name), NEEDED(tensor)->tensor); });
}

meshard_status meshard_state_add_value(meshard_state* state, const char* section, const char* name,
                                       void* value, meshard_dtype dtype) {
  return guarded([&] {
    NEEDED(state)->dict.add_value(NEEDED(section), NEEDED(name),
                                  View(NEEDED(value), 1, dtype_of(dtype)));
  });
}

meshard_status meshard_state_add_values(meshard_state* state, const char* section, const char* name,
                                        meshard_view values) {
  return guarded(
      [&] { NEEDED(state)->dict.add_values(NEEDED(section), NEEDED(name), view_of(values)); });
}

meshard_status meshard_state_add_rows(meshard_state* state, const char* section, const char* name,
                                      const meshard_rows* rows) {
  return guarded([&] {
    const Rows given = rows_of(NEEDED(name), completed(NEEDED(rows), MESHARD_ROWS_INIT));
    NEEDED(state)->dict.add_rows(NEEDED(section), name, given);
  });
}

meshard_status meshard_state_add_row_buffer(meshard_state* state, const char* section,
                                            const char* name, meshard_view storage,
                                            const int64_t* row_shape, size_t row_ndim,
                                            meshard_view count) {
  return guarded([&] {
    NEEDED(state)->dict.add_row_buffer(NEEDED(section), NEEDED(name), view_of(storage),
                                       shape_of(row_shape, row_ndim, "row_shape"), view_of(count));
  });
}

meshard_status meshard_state_add_extra(meshard_state* state, const char* section, const char* owner,
                                       const meshard_extra_state* extra) {
  return guarded([&] {
    NEEDED(state)->dict.add_extra(NEEDED(section), NEEDED(owner),
                                  extra_of(completed(NEEDED(extra), MESHARD_EXTRA_STATE_INIT)));
  });
}

meshard_status meshard_save(meshard_state* state, const char* path,
                            const meshard_save_options* options) {
  return guarded([&] {
    const meshard_save_options given = completed(options, MESHARD_SAVE_OPTIONS_INIT);
    const StateDict& dict = NEEDED(state)->dict;
    if (given.background != 0) {
      state->pending = save_async(dict, NEEDED(path), save_options(given, state->rank));
    } else {
      save(dict, NEEDED(path), save_options(given, state->rank));
      state->pending = {};
    }
  });
}

meshard_status meshard_state_wait(meshard_state* state) {
  return guarded([&] { NEEDED(state)->pending.wait(); });
}

meshard_status meshard_load(meshard_state* state, const char* path,
                            const meshard_load_options* options) {
  return guarded([&] { load_into(state, NEEDED(path), options); });
}

const char* meshard_state_missing(const meshard_state* state, size_t index) {
  return or_else<const char*>(nullptr,
                              [&] { return name_at(NEEDED(state)->report.missing, index); });
}

const char* meshard_state_unexpected(const meshard_state* state, size_t index) {
  return or_else<const char*>(nullptr,
                              [&] { return name_at(NEEDED(state)->report.unexpected, index); });
}

const meshard_setting_difference* meshard_state_differing_setting(const meshard_state* state,
                                                                  size_t index) {
  return or_else<const meshard_setting_difference*>(nullptr, [&] {
    return index < NEEDED(state)->differences.size() ? &state->differences[index] : nullptr;
  });
}

meshard_status meshard_listing_create(const meshard_group* group, const char* path,
                                      meshard_listing** listing) {
  return guarded(
      [&] { hand_out(listing, "listing", [&] { return listing_of(group, NEEDED(path)); }); });
}

void meshard_listing_destroy(meshard_listing* listing) { delete listing; }

size_t meshard_listing_count(const meshard_listing* listing) {
  return or_else<size_t>(0, [&] { return NEEDED(listing)->infos.size(); });
}

const meshard_tensor_info* meshard_listing_at(const meshard_listing* listing, size_t index) {
  return or_else<const meshard_tensor_info*>(nullptr, [&] {
    return index < NEEDED(listing)->infos.size() ? &listing->infos[index] : nullptr;
  });
}

const meshard_tensor_info* meshard_listing_find(const meshard_listing* listing, const char* section,
                                                const char* name) {
  using Key = std::pair<std::string_view, std::string_view>;
  return or_else<const meshard_tensor_info*>(nullptr, [&] {
    const auto found = std::ranges::equal_range(
        NEEDED(listing)->infos, Key(NEEDED(section), NEEDED(name)), {},
        [](const meshard_tensor_info& info) { return Key(info.section, info.name); });
    return found.empty() ? nullptr : &found.front();
  });
}

meshard_status meshard_series_save(meshard_state* state, const char* folder, int64_t step, int keep,
                                   const meshard_save_options* options) {
  return guarded([&] {
    const meshard_save_options given = completed(options, MESHARD_SAVE_OPTIONS_INIT);
    const StateDict& dict = NEEDED(state)->dict;
    const Series series(NEEDED(folder), {.keep = keep != 0 ? std::optional(keep) : std::nullopt,
                                         .allow_narrowing = given.allow_narrowing != 0});
    if (given.background != 0) {
      state->pending = series.save_async(dict, step, save_options(given, state->rank));
    } else {
      series.save(dict, step, save_options(given, state->rank));
      state->pending = {};
    }
  });
}

meshard_status meshard_series_resume(meshard_state* state, const char* folder,
                                     const meshard_load_options* options, int64_t* step) {
  return guarded([&] {
    int64_t& resumed = *NEEDED(step);
    keep_report(*NEEDED(state), {});
    const meshard_load_options given = completed(options, MESHARD_LOAD_OPTIONS_INIT);
    const Series series(NEEDED(folder), {.allow_narrowing = given.allow_narrowing != 0});
    LoadReport report;
    resumed = series.resume(state->dict, load_options(given), &report).value_or(-1);
    keep_report(*state, std::move(report));
  });
}

meshard_status meshard_series_newest(const meshard_group* group, const char* folder,
                                     int64_t* step) {
  return guarded(
      [&] { *NEEDED(step) = Series(NEEDED(folder)).newest(group_of(group)).value_or(-1); });
}

meshard_status meshard_series_load(meshard_state* state, const char* folder, int64_t step,
                                   const meshard_load_options* options) {
  return guarded([&] { load_into(state, Series(NEEDED(folder)).path_of(step), options); });
}

meshard_status meshard_series_list(const meshard_group* group, const char* folder, int64_t step,
                                   meshard_listing** listing) {
  return guarded([&] {
    hand_out(listing, "listing",
             [&] { return listing_of(group, Series(NEEDED(folder)).path_of(step)); });
  });
}
