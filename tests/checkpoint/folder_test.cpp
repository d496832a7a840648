// Replacing checkpoints, series of them, and saves in the background.

#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

class Folders : public WithContext {
 protected:
  SharedFolder folder;
  Versioned model{context};
};

TEST_F(Folders, OnlyACheckpointOrAnEmptyFolderIsReplaced) {
  folder.change([](Scratch& own) {
    own.put("theirs/model.safetensors", "precious");
    own.put("lookalike/meshard.json", "{}");
    own.put("file", "precious");
    create_directory(own.path() / "empty");
    create_symlink("empty", own.path() / "link");
  });
  for (const std::string name : {"theirs", "file"}) {
    EXPECT_TRUE(
        refused({name, "no checkpoint of meshard's"}, [&] { save(model.at(1), folder / name); }));
  }
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"is not replaced"},
                    [&] { save(model.at(1), folder / "lookalike"); }));
  EXPECT_EQ(read_file(folder / "theirs/model.safetensors"), "precious");
  save(model.at(1), folder / "empty/");
  save(model.at(2), folder / "link");
  save(model.at(3), folder / "new/and/deep");
  EXPECT_EQ(model.load_from(folder / "empty"), 2);
  EXPECT_EQ(folder.list(), (Names{"empty", "file", "link", "lookalike", "new", "theirs"}));
}

TEST_F(Folders, WhatAUserAddedSurvivesAReplacement) {
  save(model.at(1), folder / "c", {.files = {{"old.txt", "old"}}});
  folder.change([](Scratch& own) { own.put("c/notes/today.txt", "mine"); });
  save(model.at(2), folder / "c", {.files = {{"new.txt", "new"}}});
  EXPECT_EQ(folder.list("c"), (Names{"meshard.json", "model.safetensors", "new.txt", "notes"}));
  EXPECT_EQ(read_file(folder / "c/notes/today.txt"), "mine");
  EXPECT_EQ(folder.list(), Names{"c"});
}

TEST_F(Folders, AFileThatWouldHideTheNewWeightsIsNotCarriedOver) {
  save(model.at(1), folder / "c");
  folder.change([](Scratch& own) { own.put("c/model.safetensors.index.json", "{}"); });
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"index.json is no part of the checkpoint"},
                    [&] { save(model.at(2), folder / "c"); }));
}

TEST_F(Folders, TheWorkingFolderIsNotReplaced) {
  const std::filesystem::path before = std::filesystem::current_path();
  current_path(folder / "");
  EXPECT_TRUE(refused({"working folder"}, [&] { save(model.at(1), "."); }));
  save(model.at(1), "relative");
  EXPECT_EQ(model.load_from("relative/model.safetensors"), 1);
  current_path(before);
}

TEST_F(Folders, ADamagedStepIsPassedOverAndSetAside) {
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

TEST_F(Folders, ACheckpointThatACrashLeftAsideCounts) {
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

TEST_F(Folders, ASeriesKeepsTheLastStepsAndTouchesNothingElse) {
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
  series.save(model.at(4), 4);
  EXPECT_EQ(folder.list("run"), (Names{".step-3.meshard-notes", "step-007", "step-1", "step-10",
                                       "step-11", "step-2", "step-4", "step-99"}));
  EXPECT_EQ(series.newest(world), 11);
  EXPECT_TRUE(fails(ErrorCode::io, {"it is a series"}, [&] { load(model.state, folder / "run"); }));

  folder.change([](Scratch& own) { resize_file(own.path() / "run/step-11/model.safetensors", 9); });
  EXPECT_EQ(series.newest(world), 10);
  folder.change([](Scratch& own) {
    own.put("run/step-12/meshard.json", R"({"format": "meshard", "version": 7})");
  });
  EXPECT_TRUE(
      fails(ErrorCode::unavailable, {"version 7"}, [&] { std::ignore = series.newest(world); }));
  EXPECT_TRUE(refused({"at least 1"}, [&] { Series("x", {.keep = 0}); }));
}

TEST_F(Folders, AnAsynchronousSaveKeepsTheValuesOfItsStartAndCommitsUnattended) {
  const PendingSave pending = save_async(model.at(1), folder / "c", {.block_bytes = 64});
  model.set(2);
  for (int look = 0; look < 3000 && !exists(folder / "c"); ++look) fall_behind();
  EXPECT_EQ(folder.list("c"), (Names{"meshard.json", "model.safetensors"}));
  pending.wait();
  pending.wait();
  EXPECT_EQ(model.load_from(folder / "c"), 1);
}

TEST_F(Folders, TheContextsEndWaitsForASave) {
  PendingSave pending;
  {
    const Context brief(MPI_COMM_WORLD, {.timeout = kTimeout});
    pending = save_async(Versioned(brief).at(7), folder / "c");
  }
  EXPECT_EQ(model.load_from(folder / "c"), 7);
  pending.wait();
}

}  // namespace
}  // namespace meshard::test
