// Each file operation of a save fails in turn, on each rank.

#include "checkpoint/disk_faults.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

class DiskFaults : public WithContext {
 protected:
  /// Replaces step 2 of a series, which then drops step 1. Returns the victim's operations.
  std::string save_with_fault(int victim, int after, int fault, bool in_background) {
    save(model.at(1), folder / "run/step-1");
    Series(folder / "run").save(model.at(1), 2);
    EXPECT_EQ(folder.list("run"), (Names{"step-1", "step-2"})) << "debris was left";
    const Series series(folder / "run", {.keep = 1});
    const SaveOptions options = {.files = {{"config.json", "{}"}}, .block_bytes = 128};
    std::string error;
    // A full disk stays full.
    if (rank == victim) arm_fault(after, fault, /*stays=*/fault == ENOSPC);
    try {
      in_background ? series.save_async(model.at(2), 2, options).wait()
                    : series.save(model.at(2), 2, options);
    } catch (const Error& thrown) {
      error = thrown.what();
    }
    std::string operations = shared_text(disarm_fault(), victim);
    SCOPED_TRACE("rank " + std::to_string(victim) + ": " + operations);
    EXPECT_EQ(shared_text(error), error);
    EXPECT_TRUE(error.empty() || mentions(error, {"step-2", std::strerror(fault)}));
    const bool is_new = error.empty() || mentions(error, {"the new checkpoint is in place"});
    EXPECT_EQ(model.load_from(series.path_of(2)), is_new ? 2 : 1) << error;
    EXPECT_EQ(series.newest(world), 2);
    failures += error.empty() ? 0 : 1;
    return operations;
  }

  SharedFolder folder;
  Versioned model{context};
  int failures = 0;
};

TEST_F(DiskFaults, LeaveTheOldCheckpointOrTheNewAndOneErrorOnAllRanks) {
  for (int victim = 0; victim < size; ++victim) {
    for (const auto& [fault, in_background] :
         {std::pair{EIO, false}, {ENOSPC, false}, {EIO, true}, {ENOSPC, true}}) {
      failures = 0;
      int after = 0;
      while (mentions(save_with_fault(victim, after, fault, in_background), {"!"})) ++after;
      EXPECT_GE(failures, victim == 0 ? 25 : 4);
    }
  }
}

TEST_F(DiskFaults, AllIsSyncedBeforeTheRenameAndThatBeforeAnythingIsDeleted) {
  const std::string operations = save_with_fault(0, 1000, EIO, /*in_background=*/false);
  const std::string file = "pwrite fsync close open ";
  EXPECT_TRUE(mentions(operations, {file + file + file,
                                    "open fsync close open close rename rename open fsync close"}));
  EXPECT_LT(operations.rfind("pwrite"), operations.find("rename rename"));
  EXPECT_GT(operations.find("unlink"), operations.find("rename rename"));
  EXPECT_TRUE(save_with_fault(size - 1, 1000, EIO, /*in_background=*/false)
                  .ends_with("pwrite fsync close "));
}

TEST_F(DiskFaults, AFailureInTheBackgroundIsReportedByTheNextSaveAndItsHandle) {
  if (rank == size - 1) arm_fault(0, EIO);
  const PendingSave pending = save_async(model.at(1), folder / "a", {.block_bytes = 64});
  EXPECT_TRUE(fails(ErrorCode::io, {"asynchronous save", "/a failed"},
                    [&] { save(model.at(2), folder / "b"); }));
  disarm_fault();
  EXPECT_TRUE(fails(ErrorCode::io, {"/a failed"}, [&] { pending.wait(); }));
  save(model.at(2), folder / "b");
  EXPECT_EQ(folder.list(), Names{"b"});
}

}  // namespace
}  // namespace meshard::test
