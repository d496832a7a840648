// Listing what a path holds, before a state is made.

#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

class Listings : public WithContext {
 protected:
  SharedFolder folder;
};

TEST_F(Listings, TellAProgramWhatToMake) {
  const Versioned saved(context, 37);
  const Series series(folder / "run");
  series.save_async(saved.at(6), 12);
  const std::vector tensors = list_tensors(world, series.path_of(12));
  const std::int64_t share = (37 + size - 1 - rank) / size;
  ASSERT_EQ(tensors,
            (std::vector<TensorInfo>{{"model", "v", {37}, DType::f32, "f32", false, share}}));
  EXPECT_EQ(Versioned(context, tensors[0].shape[0]).load_from(series.path_of(12)), 6);
}

TEST_F(Listings, AreTheSameFromOneRankAndFromAll) {
  for (const std::filesystem::path& path :
       {test_data() / "checkpoint-v1", test_data() / "checkpoint-v2/run", kTinyGpt2,
        kTinyGpt2 / "model.safetensors", test_data() / "tiny-gpt2-dcp",
        test_data() / "checkpoint-v2/model.safetensors.index.json"}) {
    std::vector together = list_tensors(world, path);
    for (TensorInfo& info : together) info.local_rows = info.shape.empty() ? 0 : info.shape[0];
    EXPECT_FALSE(together.empty());
    EXPECT_EQ(together, list_tensors(path)) << path;
  }
  const std::vector old = list_tensors(world, test_data() / "checkpoint-v1");
  EXPECT_EQ(std::ranges::count_if(old, &TensorInfo::is_alias), 1);
  EXPECT_EQ(old.back().section, "run");
  EXPECT_EQ(
      list_tensors(test_data() / "npy/fortran.npy"),
      (std::vector<TensorInfo>{{"model", "fortran", {3, 4, 5}, DType::f64, "f64", false, 3}}));
}

TEST_F(Listings, GiveTheStoredNameOfADTypeThatMeshardLacks) {
  folder.change([](Scratch& own) {
    own.put("odd.safetensors", safetensors(R"({"a":{"dtype":"F4","shape":[4],"data_offsets":[0,2]},
        "b":{"dtype":"Q3","shape":[],"data_offsets":[2,3]}})",
                                           "123"));
  });
  const std::vector tensors = list_tensors(world, folder / "odd.safetensors");
  ASSERT_EQ(tensors.size(), 2U);
  EXPECT_EQ(tensors[0].dtype_name, "F4");
  EXPECT_EQ(tensors[0].dtype, DType::u8);
  EXPECT_EQ(tensors[1], (TensorInfo{"model", "b", {}, std::nullopt, "Q3"}));
}

TEST_F(Listings, OnlyRankZeroOpensFiles) {
  // A relative path leads to the file only from rank 0's working folder.
  const std::filesystem::path before = std::filesystem::current_path();
  current_path(rank == 0 ? std::filesystem::absolute(test_data() / "npy") : folder / "");
  std::vector<TensorInfo> tensors;
  EXPECT_NO_THROW(tensors = list_tensors(world, "flags.npy"));
  current_path(before);
  ASSERT_EQ(tensors.size(), 1U);
  EXPECT_EQ(tensors[0].dtype, DType::boolean);
}

TEST_F(Listings, AllRanksHearOfAWrongPath) {
  const auto list = [&](const std::filesystem::path& path) {
    return [this, path] { static_cast<void>(list_tensors(world, path)); };
  };
  EXPECT_TRUE(fails(ErrorCode::io, {"cannot open", "absent"}, list(folder / "absent")));
  EXPECT_TRUE(fails(ErrorCode::io, {"load each .npy file"}, list(test_data() / "npy")));
  NEEDS_RANKS(size > 1);
  EXPECT_TRUE(
      fails(ErrorCode::mismatch, {"path-0", "path-1"}, list(rank == 1 ? "path-1" : "path-0")));
}

}  // namespace
}  // namespace meshard::test
