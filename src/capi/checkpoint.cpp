#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

struct meshard_state {
  std::vector<std::shared_ptr<Stateful>> owners;
  StateDict dict;
  int rank;
  PendingSave pending{};
  LoadReport report{};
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

SaveOptions save_options(const meshard_state& state, const meshard_save_options& given) {
  SaveOptions options = {
      .show_progress = given.show_progress != 0,
      .replicas = given.first_replica != 0 ? Replicas::take_first : Replicas::compare};
  for (const meshard_file& file :
       list_of(given.files, state.rank == 0 ? given.file_count : 0, "files")) {
    const std::span text = list_of(static_cast<const char*>(file.bytes), file.count, "file.bytes");
    if (!options.files.try_emplace(NEEDED(file.name), text.begin(), text.end()).second) {
      throw BadArgument(fmt::format("two files are named \"{}\"", file.name));
    }
  }
  if (given.file_bytes != 0) options.file_bytes = given.file_bytes;
  if (given.block_bytes != 0) options.block_bytes = given.block_bytes;
  return options;
}

LoadOptions load_options(const meshard_load_options* options) {
  const meshard_load_options given = completed(options, MESHARD_LOAD_OPTIONS_INIT);
  LoadOptions chosen = {.strict = given.strict != 0,
                        .verify_first = given.verify_first != 0,
                        .show_progress = given.show_progress != 0};
  if (given.rename != nullptr) {
    chosen.rename = [given](std::string_view stored) -> std::optional<std::string> {
      // The answer may point into the question.
      const std::string asked(stored);
      if (const char* name = given.rename(asked.c_str(), given.user)) return name;
      return {};
    };
  }
  if (given.filter != nullptr) {
    chosen.filter = [given](std::string_view name) {
      return given.filter(std::string(name).c_str(), given.user) != 0;
    };
  }
  return chosen;
}

void load_into(meshard_state* state, const std::filesystem::path& path,
               const meshard_load_options* options) {
  const LoadOptions chosen = load_options(options);
  NEEDED(state)->report = {};
  state->report = load(state->dict, path, chosen);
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
      state->pending = save_async(dict, NEEDED(path), save_options(*state, given));
    } else {
      save(dict, NEEDED(path), save_options(*state, given));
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

meshard_status meshard_series_save(meshard_state* state, const char* folder, int64_t step, int keep,
                                   const meshard_save_options* options) {
  return guarded([&] {
    const meshard_save_options given = completed(options, MESHARD_SAVE_OPTIONS_INIT);
    const StateDict& dict = NEEDED(state)->dict;
    const Series series(NEEDED(folder), {.keep = keep != 0 ? std::optional(keep) : std::nullopt});
    if (given.background != 0) {
      state->pending = series.save_async(dict, step, save_options(*state, given));
    } else {
      series.save(dict, step, save_options(*state, given));
      state->pending = {};
    }
  });
}

meshard_status meshard_series_resume(meshard_state* state, const char* folder,
                                     const meshard_load_options* options, int64_t* step) {
  return guarded([&] {
    int64_t& resumed = *NEEDED(step);
    NEEDED(state)->report = {};
    resumed = Series(NEEDED(folder))
                  .resume(state->dict, load_options(options), &state->report)
                  .value_or(-1);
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
