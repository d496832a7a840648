// Replacing checkpoints, and saves in the background.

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

TEST_F(Folders, WhatAUserAddedInOrInPlaceOfASectionsFolderSurvivesToo) {
  save(model.at(1), folder / "c");
  folder.change([](Scratch& own) {
    own.put("c/ema/notes.txt", "mine");
    own.put("c/run", "a file");
  });
  int step = 1;
  model.state.add("ema", "v", model.tensor);
  model.state.add_value("run", "step", step);
  for (const int version : {2, 3}) save(model.at(version), folder / "c");
  EXPECT_EQ(folder.list("c"),
            (Names{"ema", "meshard.json", "model.safetensors", "run", "run.added"}));
  EXPECT_EQ(folder.list("c/ema"), (Names{"model.safetensors", "notes.txt"}));
  EXPECT_EQ(folder.list(), Names{"c"});
  EXPECT_TRUE(refused({"folder run of its own"},
                      [&] { save(model.at(4), folder / "c", {.files = {{"run", ""}}}); }));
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
