#include "checkpoint/load.hpp"

#include "checkpoint/files/folder.hpp"
#include "checkpoint/load_plan.hpp"
#include "checkpoint/owner_settings.hpp"
#include "core/text.hpp"

namespace meshard {
namespace detail {

void overwrite(const Contents& contents, const std::function<void()>& check,
               const std::function<void()>& write, const std::function<void()>& finish) {
  const char* verdict = "was not touched";
  try {
    check();
    contents.ranks().bootstrap().all_or_none("preparing a load", [&] {
      contents.for_each_owner(
          [](const std::string& /*section*/, Stateful& owner) { owner.before_load(); });
    });
    verdict = "is now partly overwritten";
    write();
    contents.ranks().bootstrap().all_or_none("ending a load", [&] {
      contents.for_each_owner(
          [](const std::string& /*section*/, Stateful& owner) { owner.after_load(); });
    });
    if (finish) finish();
  } catch (const Error& error) {
    throw suffixed(error, fmt::format("the state {}", verdict));
  }
}

void prepare_owners(
    const Contents& contents,
    const std::function<bool(const std::string& section, const std::string& name)>& is_stored) {
  contents.ranks().bootstrap().all_or_none("making room for a load", [&] {
    contents.for_each_owner([&](const std::string& section, Stateful& owner) {
      owner.prepare_entries([&](const std::string& name) { return is_stored(section, name); });
    });
  });
}

LoadReport load_from(const Contents& contents, const OpenSource& open, const LoadOptions& options) {
  Bootstrap& setup = contents.ranks().bootstrap();
  const Traced range(contents.ranks().environment().trace(), "load");
  std::unique_ptr<Source> source;
  std::unique_ptr<Inventory> inventory;
  std::unique_ptr<LoadPlan> plan;
  std::unique_ptr<SettingsLoad> settings;
  const auto check = [&] {
    contents.throw_deferred_error();
    const std::vector sections = all_sections(contents);
    source = open(sections);
    StoredNames names;
    MappingRules rules({});
    setup.all_or_none("naming a checkpoint's tensors", [&] {
      rules = MappingRules(options.mappings);
      names = rename_stored(*source, options);
    });
    prepare_owners(contents, [&](const auto& section, const auto& name) {
      const std::map<std::string, std::string>& stored = names[section];
      return (stored.contains(name) || stored.contains(rules.first_stored_name(section, name))) &&
             takes_part(options, name);
    });
    inventory = std::make_unique<Inventory>(contents, Inventory::Purpose::load);
    setup.all_or_none("matching a checkpoint's names", [&] {
      name_nameless(*source, *inventory, options, rules, names);
      plan = std::make_unique<LoadPlan>(*source, std::move(names), *inventory,
                                        MappedState(rules, inventory->items, sections), options,
                                        contents.group);
      if (options.strict) plan->check_complete();
    });
    setup.agree("loading a checkpoint",
                fmt::format("verify_first {}\nrestore_settings {}\n{}{}", options.verify_first,
                            options.restore_settings, describe_mappings(options.mappings),
                            plan->description));
    settings = std::make_unique<SettingsLoad>(contents, *source, options);
    if (plan->has_rows()) plan->plan_rows(contents.group);
    if (options.verify_first) plan->report.bytes_read += source->verify(plan->tensors);
    if (plan->aside.stored.empty()) return;
    plan->report.bytes_read += source->read(plan->aside);
    setup.all_or_none("comparing tied tensors", [&] { plan->check_twins(); });
  };
  const auto write = [&] {
    if (plan->has_rows()) {
      setup.all_or_none("resizing arrays of rows",
                        [&] { plan->resize_row_arrays(contents.ranks().environment()); });
    }
    plan->report.bytes_read += source->read(plan->tensors);
    setup.all_or_none("setting extra state", [&] {
      Copier copier(contents.ranks().environment());
      for (const StateEntry* entry : plan->zeroed) copier.zero(*entry);
      plan->hand_over_extras();
    });
  };
  overwrite(contents, check, write, [&] { plan->report.differing_settings = settings->finish(); });
  if (contents.group.rank() == 0 && !plan->absent.empty()) {
    contents.ranks().environment().log().write(
        LogLevel::warn, "{} lacks {} of the state, such as \"{}\"; they start from zero",
        source->name, counted(plan->absent.size(), "tensor"), plan->absent[0]);
  }
  return std::move(plan->report);
}

}  // namespace detail

LoadReport load(const StateDict& state, const std::filesystem::path& path,
                const LoadOptions& options) {
  const detail::Contents& contents = detail::Access::state(state);
  const auto open = [&](const std::vector<std::string>& sections) {
    contents.ranks().finish_pending_operation();
    return detail::open_files(contents.group, path, sections, options.show_progress);
  };
  return detail::load_from(contents, open, options);
}

std::filesystem::path checkpoint_folder(const std::filesystem::path& path) {
  return detail::folder_to_read(path);
}

}  // namespace meshard
