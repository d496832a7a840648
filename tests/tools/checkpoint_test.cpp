// Runs `meshard inspect` and `meshard verify` as a user does.

#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

const std::filesystem::path kFixture = test_data() / "checkpoint-v1";
const std::filesystem::path kTorchShards = test_data() / "tiny-gpt2-dcp";

TEST(InspectCommand, ListsNamesShapesDTypesAndSizes) {
  EXPECT_TRUE(mentions(execute({TOOL, "inspect", kFixture}).out,
                       {"bf16", "[5, 7]", "70 B", "tied to scalar", "per rank, from 3 ranks",
                        "7 tensors", "format version 1"}));
  const auto listing = [](const std::string& path) {
    return nlohmann::json::parse(execute({TOOL, "inspect", path, "--json"}).out);
  };
  EXPECT_EQ(listing(kFixture)["tensors"][1],
            (nlohmann::json{{"section", "model"},
                            {"name", "grille à \"trous\""},
                            {"bytes", 70},
                            {"shape", {5, 7}},
                            {"dtype", "bf16"},
                            {"file", "model-00001-of-00002.safetensors"}}));
  for (const std::filesystem::path& path :
       {kTinyGpt2, kTinyGpt2 / "model.safetensors", kTorchShards}) {
    EXPECT_EQ(listing(path)["bytes"], 4 * 52452) << path;
  }
}

TEST(VerifyCommand, SucceedsOnlyForWhatIsWhole) {
  const Outcome whole = execute({TOOL, "verify", kFixture});
  EXPECT_EQ(whole.status, 0);
  EXPECT_TRUE(mentions(whole.out, {"is whole"}));
  for (const auto& entry : std::filesystem::directory_iterator(kFixture)) {
    Scratch folder;
    const std::string name = entry.path().filename();
    copy(kFixture, folder.path());
    remove(folder.path() / name);
    EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", folder.path()}), {name}));
    std::string bytes = read_file(entry.path());
    bytes[bytes.size() - 2] ^= 1;
    folder.put(name, bytes);
    EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", folder.path()}), {name}));
  }
}

TEST(VerifyCommand, SaysWhatItCannotKnow) {
  EXPECT_TRUE(mentions(execute({TOOL, "verify", kTorchShards}).out,
                       {"no checksums", "missing last shard"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", kTinyGpt2, "--need-checksums"}),
                                {"no checksums"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", "nowhere"}), {"nowhere", "No such file"}));
}

}  // namespace
}  // namespace meshard::test
