// The settings of owners: saved, compared and restored.

#include <bit>

#include "checkpoint/files/settings_file.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

using Differences = std::vector<SettingDifference>;

class Configured final : public Stateful {
 public:
  explicit Configured(std::vector<Setting> initial) : present(std::move(initial)) {}

  std::vector<StateEntry> state_entries() override { return {}; }
  void after_load() override { on_call("after_load"); }
  std::vector<Setting> settings() override { return present; }
  void restore_settings(const std::vector<Setting>& stored) override {
    restored.clear();
    for (const Setting& each : stored) restored[each.name] = each.value;
    on_call("restore");
  }

  std::vector<Setting> present;
  std::map<std::string, double> restored;
  std::function<void(const std::string&)> on_call = [](const std::string& /*hook*/) {};
};

class OwnerSettings : public WithContext {
 protected:
  OwnerSettings() { model.state.add("optimizer", owner); }

  using Restored = std::map<std::string, double>;

  static std::string of_stage(int stage) { return "h." + std::to_string(stage) + ".w.decay"; }

  SharedFolder folder;
  Configured owner{{{"w.decay", 0.1}, {"w.rate", 3e-4, false}, {of_stage(rank), 1}}};
  Versioned model{context};
};

TEST_F(OwnerSettings, AllRanksHearOfEveryStagesDifferencesButNotOfTheRate) {
  const Series series(folder / "run");
  series.save_async(model.at(1), 1).wait();
  EXPECT_EQ(list_tensors(series.path_of(1)).size(), 1U);
  LoadReport report;
  owner.present[1].value = 1e-4;
  owner.present.push_back({"new.decay", 1});
  EXPECT_EQ(log_of([&] { series.resume(model.state, {}, &report); }), "");
  EXPECT_EQ(report.differing_settings, Differences{});

  owner.present[0].value = 0;
  if (rank == size - 1) owner.present[2].value = 2;
  const std::string log = log_of([&] { series.resume(model.state, {}, &report); });
  EXPECT_EQ(report.differing_settings, (Differences{{"optimizer", of_stage(size - 1), 1, 2},
                                                    {"optimizer", "w.decay", 0.1, 0}}));
  EXPECT_TRUE(
      mentions(log, {"step-1 differs in 2 settings", of_stage(size - 1), "restore_settings"}));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(owner.restored, Restored{});
}

TEST_F(OwnerSettings, EachOwnerGetsItsOwnAfterAllHaveLoaded) {
  Configured second({{"v.trainable", 1}});
  model.state.add("model", second);
  save(model.state, folder / "c");
  Names calls;
  owner.on_call = [&](const std::string& hook) { calls.push_back("first " + hook); };
  second.on_call = [&](const std::string& hook) {
    world.barrier();
    calls.push_back("second " + hook);
  };
  owner.present = {{"w.rate", 0, false}, {of_stage(0), 7}, {"new.decay", 7}};
  EXPECT_EQ(load(model.state, folder / "c", {.restore_settings = true}).differing_settings,
            Differences{});
  EXPECT_EQ(owner.restored, (Restored{{"w.rate", 3e-4}, {of_stage(0), 1}}));
  EXPECT_EQ(second.restored, (Restored{{"v.trainable", 1}}));
  EXPECT_EQ(calls,
            (Names{"first after_load", "second after_load", "first restore", "second restore"}));

  owner.on_call = [&](const std::string& hook) {
    if (hook == "restore" && rank == size - 1) throw Error(ErrorCode::invalid_argument, "bad beta");
  };
  EXPECT_TRUE(refused({"bad beta", "partly overwritten"},
                      [&] { load(model.state, folder / "c", {.restore_settings = true}); }));
}

TEST_F(OwnerSettings, EveryDoubleComesBackExactly) {
  std::mt19937_64 random(test_seed());
  owner.present = {{"zero", -0.0},    {"least", 5e-324},    {"most", 1.7976931348623157e308},
                   {"up", kInfinity}, {"down", -kInfinity}, {"n\"\u00e4n", std::nan("")}};
  for (int index = 0; index < 2000; ++index)
    owner.present.push_back({std::to_string(index), std::bit_cast<double>(random() >> 1)});
  save(model.state, folder / "c", {.block_bytes = 4096});
  EXPECT_EQ(load(model.state, folder / "c").differing_settings, Differences{});
  load(model.state, folder / "c", {.restore_settings = true});
  std::vector<double> sent;
  std::vector<double> back;
  for (const Setting& each : owner.present) {
    sent.push_back(each.value);
    back.push_back(owner.restored.at(each.name));
  }
  EXPECT_TRUE(holds(back, sent));
}

TEST_F(OwnerSettings, RenameAndFilterSeeTheParametersName) {
  owner.present = {{"a.decay", 1}, {"b.decay", 2}, {"c.decay", 3}};
  save(model.state, folder / "c");
  const auto rename = [](std::string_view name) -> std::optional<std::string> {
    if (name == "b") return std::nullopt;
    return std::string(name == "a" ? "b" : name);
  };
  load(model.state, folder / "c",
       {.rename = rename,
        .filter = [](std::string_view name) { return name != "c"; },
        .restore_settings = true});
  EXPECT_EQ(owner.restored, (Restored{{"b.decay", 1}}));
}

TEST_F(OwnerSettings, ACheckpointWithoutAnyLoadsAsBefore) {
  const std::vector present = std::exchange(owner.present, {});
  save(model.at(4), folder / "c");
  EXPECT_EQ(folder.list("c"), (Names{"meshard.json", "model.safetensors"}));
  owner.present = present;
  EXPECT_EQ(log_of([&] { EXPECT_EQ(model.load_from(folder / "c"), 4); }), "");
  EXPECT_TRUE(mentions(log_of([&] { load(model.state, folder / "c", {.restore_settings = true}); }),
                       {"holds no settings"}));
  EXPECT_EQ(owner.restored, Restored{});
}

TEST_F(OwnerSettings, DamageIsFoundFirstAndASeriesGoesBack) {
  const Series series(folder / "run");
  for (const int step : {1, 2, 3}) series.save(model.at(step), step);
  folder.change([](Scratch& own) {
    std::string text = read_file(own.path() / "run/step-3/meshard-settings.json");
    own.put("run/step-2/meshard-settings.json", text + " ");
    own.put("run/step-3/meshard-settings.json", text.replace(text.find("0.1"), 3, "0.2"));
  });
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"meshard-settings.json is damaged", "not touched"},
                    [&] { load(model.at(0), series.path_of(3)); }));
  EXPECT_EQ(model.value(), 0);
  EXPECT_TRUE(mentions(log_of([&] { EXPECT_EQ(series.resume(model.state), 1); }),
                       {"step-3 is passed over", "step-2 is passed over"}));
}

TEST_F(OwnerSettings, WhatRanksDisagreeOnIsLeftOut) {
  NEEDS_RANKS(size >= 2);
  owner.present = {{"w.trainable", rank == 0 ? 1.0 : 0.0}, {"w.decay", 0.1}};
  EXPECT_TRUE(mentions(log_of([&] { save(model.state, folder / "c"); }),
                       {"leaves out 1 setting", "\"w.trainable\""}));
  load(model.state, folder / "c", {.restore_settings = true});
  EXPECT_EQ(owner.restored, (Restored{{"w.decay", 0.1}}));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"restore_settings"},
                    [&] { load(model.state, folder / "c", {.restore_settings = rank == 0}); }));
}

TEST_F(OwnerSettings, BadNamesAndBadFilesAreRefused) {
  EXPECT_TRUE(refused({"meshard-settings.json of its own"}, [&] {
    save(model.state, folder / "c", {.files = {{"meshard-settings.json", "{}"}}});
  }));
  if (rank == size - 1) owner.present.push_back({"\xFF"});
  EXPECT_TRUE(
      refused({"\"optimizer\" has a setting", "UTF-8"}, [&] { save(model.state, folder / "c"); }));

  Scratch own;
  const detail::File file(own.put("settings.json", "?"));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {R"(no object for the section "a")"},
                    [&] { detail::parse_settings(file, R"({"a": 1})"); }));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {R"(no number for the setting "b")"},
                    [&] { detail::parse_settings(file, R"({"a": {"b": "1"}})"); }));
}

}  // namespace
}  // namespace meshard::test
