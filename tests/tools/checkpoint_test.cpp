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
  for (const std::filesystem::path& fixture : {kFixture, test_data() / "checkpoint-v2"}) {
    const Outcome whole = execute({TOOL, "verify", fixture});
    EXPECT_EQ(whole.status, 0);
    EXPECT_TRUE(mentions(whole.out, {"is whole"}));
    for (const std::string& name : files_below(fixture)) {
      Scratch folder;
      copy(fixture, folder.path(), std::filesystem::copy_options::recursive);
      remove(folder.path() / name);
      EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", folder.path()}), {name}));
      std::string bytes = read_file(fixture / name);
      bytes[bytes.size() - 2] ^= 1;
      folder.put(name, bytes);
      EXPECT_TRUE(ends_in_one_error(execute({TOOL, "verify", folder.path()}), {name}));
    }
  }
}

TEST(VerifyCommand, ChecksEverySafetensorsFileThatItFinds) {
  const std::string weights = read_file(kTinyGpt2 / "model.safetensors");
  for (const std::filesystem::path& sound : {kTinyGpt2, kFixture}) {
    for (const std::string name :
         {"model.fp16.safetensors", "vae/diffusion_pytorch_model.safetensors"}) {
      Scratch folder;
      copy(sound, folder.path());
      folder.put(name, weights);
      EXPECT_EQ(execute({TOOL, "verify", folder.path()}).status, 0);
      folder.put(name, weights.substr(0, weights.size() - 1));
      EXPECT_TRUE(
          ends_in_one_error(execute({TOOL, "verify", folder.path()}), {name + " is cut short"}));
    }
  }
}

TEST(InspectCommand, TakesMemoryInProportionOrRefuses) {
  Scratch folder;
  const auto inspect = [&](const std::string& header) {
    return execute({TOOL, "inspect", folder.put("model.safetensors", safetensors(header, ""))});
  };
  const std::string empty = R"(":{"dtype":"U8","shape":[0],"data_offsets":[0,0]})";
  std::string header = "{\"\\u001b" + std::string(1'000'000, 'x') + empty;
  for (int index = 0; index < 5000; ++index) header += ",\"" + std::to_string(index) + empty;
  const Outcome listed = inspect(header + "}");
  EXPECT_TRUE(mentions(listed.out, {"\\x1bxxx", "more bytes]", "5001 tensors"}));
  EXPECT_LT(listed.out.size(), 2'000'000U);

  header = R"({"__metadata__":[0)";
  while (header.size() < 10'000'100) header += ",0";
  EXPECT_TRUE(ends_in_one_error(inspect(header + "]}"), {"over 5000000 values"}));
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
