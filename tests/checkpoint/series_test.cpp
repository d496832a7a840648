// Which step a series resumes from, and which steps it keeps.

#include <cmath>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"

namespace meshard::test {
namespace {

class Steps : public WithContext {
 protected:
  /// The series' folders, without the ids of those that were set aside.
  [[nodiscard]] Names listed() const {
    Names names = folder.list("run");
    for (std::string& name : names) {
      if (name.starts_with("step-") && name.find('.') != std::string::npos)
        name.resize(name.rfind('-'));
    }
    return names;
  }

  void flip_a_bit(const std::string& file, std::size_t from_end = 1) {
    folder.change([&](Scratch& own) {
      std::string bytes = read_file(own.path() / file);
      bytes[bytes.size() - from_end] ^= 1;
      own.put(file, bytes);
    });
  }

  SharedFolder folder;
  Versioned model{context};
};

TEST_F(Steps, ADamagedStepIsPassedOverAndSetAside) {
  const Series series(folder / "run");
  for (const int step : {1, 2, 3})
    series.save(model.at(step), step, {.files = {{"config.json", "{}"}}});
  folder.change([](Scratch& own) {
    remove(own.path() / "run/step-2/config.json");
    own.put("run/step-3/meshard.json", "{");
  });
  EXPECT_EQ(series.newest(world), 1);
  series.save(model.at(4), 3);
  EXPECT_EQ(model.load_from(series.path_of(3)), 4);
  EXPECT_TRUE(folder.list("run").back().starts_with("step-3.damaged-"));
}

TEST_F(Steps, ACheckpointThatACrashLeftAsideCounts) {
  const Series series(folder / "run");
  series.save(model.at(1), 5);
  folder.change([](Scratch& own) {
    rename(own.path() / "run/step-5", own.path() / "run/.step-5.meshard-old");
    create_directory(own.path() / "run/step-5");
  });
  EXPECT_EQ(series.newest(world), 5);
  EXPECT_EQ(model.load_from(series.path_of(5)), 1);
  EXPECT_EQ(checkpoint_folder(series.path_of(5)).filename(), ".step-5.meshard-old");
  series.save(model.at(2), 6);
  EXPECT_EQ(folder.list("run"), (Names{"step-5", "step-6"}));
  EXPECT_EQ(model.load_from(series.path_of(5)), 1);
}

TEST_F(Steps, ASeriesKeepsTheLastStepsAndTouchesNothingElse) {
  const Series series(folder / "run", {.keep = 2});
  EXPECT_EQ(series.newest(world), std::nullopt);
  for (const int step : {1, 8}) series.save(model.at(step), step);
  folder.change([](Scratch& own) {
    for (const char* name :
         {"step-1/tokenizer.json", "step-2/theirs", "step-99/theirs", "step-007/theirs",
          ".step-3.meshard-new-0123456789abcdef/half", ".step-3.meshard-notes"}) {
      own.put(std::string("run/") + name, "x");
    }
  });
  for (const int step : {9, 10, 11}) series.save_async(model.at(step), step);
  series.save(model.at(12), 12);
  EXPECT_EQ(folder.list("run"), (Names{".step-3.meshard-notes", "step-007", "step-1", "step-11",
                                       "step-12", "step-2", "step-99"}));
  EXPECT_EQ(series.newest(world), 12);
  EXPECT_TRUE(fails(ErrorCode::io, {"it is a series"}, [&] { load(model.state, folder / "run"); }));

  folder.change([](Scratch& own) { resize_file(own.path() / "run/step-12/model.safetensors", 9); });
  EXPECT_EQ(series.newest(world), 11);
  folder.change([](Scratch& own) {
    own.put("run/step-13/meshard.json", R"({"format": "meshard", "version": 7})");
  });
  EXPECT_TRUE(
      fails(ErrorCode::unavailable, {"version 7"}, [&] { std::ignore = series.newest(world); }));
  EXPECT_TRUE(refused({"at least 1"}, [&] { Series("x", {.keep = 0}); }));
}

TEST_F(Steps, GoingBackSetsTheLaterOnesAside) {
  const Series series(folder / "run", {.keep = 3});
  EXPECT_EQ(log_of([&] {
              EXPECT_EQ(series.resume(model.state), std::nullopt);
              for (const int step : {800, 900, 1000}) series.save(model.at(step), step);
              load(model.state, series.path_of(800));
            }),
            "");
  EXPECT_TRUE(mentions(log_of([&] { series.save_async(model.at(850), 850).wait(); }),
                       {"step-1000 is now", "step-900 is now", "went back to step 850"}));
  for (const int step : {900, 950}) series.save(model.at(step + 1), step);
  EXPECT_EQ(listed(), (Names{"step-1000.abandoned", "step-850", "step-900", "step-900.abandoned",
                             "step-950"}));
  EXPECT_EQ(series.resume(model.at(-1)), 950);
  EXPECT_EQ(model.value(), 951);
  EXPECT_EQ(model.load_from(folder / "run" / folder.list("run")[0]), 1000);
}

TEST_F(Steps, ThatAreAllDamagedAreAnErrorAndAreNotOverwritten) {
  int number = 0;
  model.state.add_value("optimizer", "number", number);
  const Series series(folder / "run");
  for (const int step : {1, 2}) series.save(model.at(step), step);
  folder.change([](Scratch& own) {
    for (const char* step : {"run/step-1", "run/step-2"})
      remove(own.path() / step / "optimizer/model.safetensors");
  });
  const std::initializer_list<std::string> parts = {"has 2 steps, but none is sound",
                                                    "no optimizer/model.safetensors"};
  EXPECT_TRUE(fails(ErrorCode::bad_file, parts, [&] { series.resume(model.state); }));
  EXPECT_TRUE(fails(ErrorCode::bad_file, parts, [&] { std::ignore = series.newest(world); }));

  series.save(model.at(9), 2);
  EXPECT_EQ(listed(), (Names{"step-1", "step-2", "step-2.damaged"}));
  EXPECT_EQ(Versioned(context).load_from(folder / "run" / folder.list("run")[2]), 2);
}

TEST_F(Steps, OneWithAChangedByteIsPassedOverAndThatIsSaidOnce) {
  const Series series(folder / "run");
  for (const int step : {1, 2, 3, 4}) series.save(model.at(step), step, {.block_bytes = 64});
  flip_a_bit("run/step-4/model.safetensors");
  const auto resumes_from = [&](int step) {
    return log_of([&] {
      EXPECT_EQ(series.resume(model.at(-1)), step);
      EXPECT_EQ(model.value(), step);
    });
  };
  EXPECT_TRUE(mentions(resumes_from(3), {"step-4 is passed over", "do not match their checksum"}));
  EXPECT_EQ(listed().back(), "step-4.damaged");
  EXPECT_EQ(resumes_from(3), "");
  flip_a_bit("run/step-3/model.safetensors", 410);
  EXPECT_TRUE(mentions(resumes_from(2), {"step-3 is passed over", "its header"}));
  // This makes its version 3.
  flip_a_bit("run/step-2/meshard.json", 4);
  EXPECT_TRUE(mentions(resumes_from(1), {"step-2 is passed over", "its version was changed"}));
  flip_a_bit("run/step-1/model.safetensors");
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {"none is sound", "step-1", "checksum", "partly overwritten"},
                    [&] { series.resume(model.state); }));
}

TEST_F(Steps, ASoundOneThatDoesNotFitTheStateIsAnError) {
  const Series series(folder / "run");
  series.save(model.at(1), 1);
  series.save(Versioned(context, 101).at(2), 2);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"step-2", "[101], but [100] is needed"},
                    [&] { series.resume(model.state); }));
}

TEST_F(Steps, ADamagedOneLeavesNothingInNamesThatTheOlderLacks) {
  const Series series(folder / "run");
  series.save(model.at(1), 1);
  int added = 5;
  model.state.add_value("a", "added", added);
  series.save(model.at(2), 2, {.block_bytes = 64});
  flip_a_bit("run/step-2/model.safetensors");
  added = 0;
  LoadReport report;
  EXPECT_EQ(series.resume(model.state, {.strict = false}, &report), 1);
  EXPECT_EQ(report.missing, Names{"added"});
  EXPECT_EQ(added, 0);
}

TEST_F(Steps, WithParametersThatAreNotFiniteDeleteNothingAndAreNotResumed) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    Fsdp fsdp(flat_mesh(context), {.precision = {.stored = dtype}});
    const Param w = fsdp.add_unit("u").add("w", {101});
    fsdp.build();
    StateDict state(world);
    state.add("model", fsdp);
    const Series series(folder / "run", {.keep = 2});
    const auto save_step = [&](int step, double last) {
      w.fill([&](Index at) { return at[0] == 100 ? last : 60'000; });
      series.save_async(state, step, {.block_bytes = 64}).wait();
    };
    for (const int step : {1, 2}) save_step(step, step);
    for (const auto& [step, poison] : {std::pair{3, std::nan("")}, {4, -kInfinity}, {5, kInfinity}})
      save_step(step, poison);
    EXPECT_EQ(listed(), (Names{"step-1", "step-2", "step-3", "step-4", "step-5"}));
    EXPECT_EQ(series.resume(state), 2);
    save_step(6, 6);
    EXPECT_EQ(listed().front(), "step-2");
    save_step(7, 7);
    EXPECT_EQ(listed(), (Names{"step-6", "step-7"}));
    folder.change([](Scratch& own) { remove_all(own.path() / "run"); });
  }
}

TEST_F(Steps, TheLastInWhichAnotherTensorIsFiniteIsKept) {
  double best_loss = kInfinity;
  model.state.add_value("run", "best_loss", best_loss);
  const Series series(folder / "run", {.keep = 2});
  for (const int step : {1, 2, 3}) series.save(model.at(step), step);
  EXPECT_EQ(listed(), (Names{"step-2", "step-3"}));
  EXPECT_TRUE(mentions(log_of([&] {
                         for (const int step : {4, 5, 6, 7})
                           series.save(model.at(std::nan("")), step);
                       }),
                       {"step-3 is kept", "\"v\" is finite"}));
  EXPECT_EQ(listed(), (Names{"step-3", "step-6", "step-7"}));
  EXPECT_TRUE(mentions(log_of([&] { EXPECT_EQ(series.resume(model.state), 7); }),
                       {"\"v\" is not finite", "last was in step-3"}));
  series.save(model.at(std::nan("")), 3);
  EXPECT_EQ(listed()[1], "step-3.abandoned");
  EXPECT_EQ(model.load_from(folder / "run" / folder.list("run")[1]), 3);
}

TEST_F(Steps, WeightsThatAreNotFiniteReplaceNothingAndAbandonNothing) {
  Fsdp fsdp(flat_mesh(context));
  const Param w = fsdp.add_unit("u").add("w", {10});
  fsdp.build();
  StateDict state(world);
  state.add("model", fsdp);
  const Series series(folder / "run");
  for (const int step : {1, 3}) series.save(state, step);
  save(state, folder / "plain");
  w.fill([](Index /*at*/) { return std::nan(""); });
  // As the two models of a GAN are, in turns.
  w.set_trainable(false);
  const std::initializer_list<std::string> parts = {"\"u.w\" is not finite", "not replaced"};
  EXPECT_TRUE(fails(ErrorCode::not_finite, parts, [&] { series.save(state, 1); }));
  EXPECT_TRUE(
      fails(ErrorCode::not_finite, parts, [&] { save_async(state, folder / "plain").wait(); }));
  EXPECT_TRUE(mentions(log_of([&] { series.save(state, 2); }), {"step-2 will not be resumed"}));
  EXPECT_EQ(listed(), (Names{"step-1", "step-2", "step-3"}));
  EXPECT_EQ(series.resume(state), 3);
}

TEST_F(Steps, OneWithDamagedDataDoesNotCountAsKept) {
  const Series series(folder / "run", {.keep = 2});
  for (const int step : {100, 200}) series.save(model.at(step), step);
  flip_a_bit("run/step-200/model.safetensors");
  EXPECT_EQ(series.resume(model.state), 100);
  series.save(model.at(250), 250);
  EXPECT_EQ(listed(), (Names{"step-100", "step-200.damaged", "step-250"}));
}

TEST_F(Steps, OneThatLostItsManifestDoesNotStopTheNextSave) {
  const Series series(folder / "run");
  for (const int step : {1, 2}) series.save(model.at(step), step);
  folder.change([](Scratch& own) { remove(own.path() / "run/step-2/meshard.json"); });
  EXPECT_EQ(series.resume(model.state), 1);
  series.save(model.at(2), 2);
  EXPECT_EQ(listed(), (Names{"step-1", "step-2", "step-2.damaged"}));
}

TEST_F(Steps, AFolderWithAnEarlierRunsWorkIsNoFreshStart) {
  const Series series(folder / "run");
  for (const int step : {2, 1}) series.save(model.at(step), step);
  EXPECT_TRUE(refused({"is a checkpoint, not a series"},
                      [&] { Series(series.path_of(1)).resume(model.state); }));
  // As after a crash between the rename of step 2 and the commit of step 1.
  folder.change([](Scratch& own) { remove_all(own.path() / "run/step-1"); });
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"has no step", "step-2.abandoned-"},
                    [&] { series.resume(model.state); }));
}

}  // namespace
}  // namespace meshard::test
