#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/files/progress_line.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

using detail::read_section;
using namespace std::string_literals;

class Safetensors : public testing::Test {
 protected:
  testing::AssertionResult rejects(const std::string& bytes, const std::string& cause) {
    const std::string path = folder.put("model.safetensors", bytes);
    return fails(ErrorCode::bad_file, {path, cause}, [&] { read_section(folder.path(), "model"); });
  }

  testing::AssertionResult rejects_index(const std::string& text, ErrorCode code,
                                         const std::string& cause) {
    folder.put("model.safetensors.index.json", text);
    return fails(code, {cause}, [&] { read_section(folder.path(), "model"); });
  }

  static std::string entry(const std::string& name, const std::string& dtype,
                           const std::string& shape, const std::string& offsets) {
    return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
           R"(],"data_offsets":[)" + offsets + "]}";
  }

  /// A file with these entries and this many bytes of data.
  static std::string file(const std::string& entries, std::size_t bytes) {
    return safetensors("{" + entries + "}", std::string(bytes, '\0'));
  }

  Scratch folder;
  std::string good = safetensors({{"a", {2, 2}, DType::f32, {1, 2, 3, 4}},
                                  {"scalar", {}, DType::bf16, {5}},
                                  {"empty", {0, 3}, DType::f16, {}}});
};

TEST_F(Safetensors, AHeaderSaysWhereEachTensorLies) {
  const auto tensors = read_section(folder.put("any name.st", good), "model");
  ASSERT_EQ(tensors.size(), 3U);
  EXPECT_EQ(tensors.at("a").shape, (Shape{2, 2}));
  EXPECT_EQ(tensors.at("a").begin, good.size() - 18);
  EXPECT_EQ(tensors.at("scalar").dtype, DType::bf16);
  EXPECT_EQ(tensors.at("scalar").begin, good.size() - 2);
  EXPECT_EQ(tensors.at("empty").bytes, 0U);
}

TEST_F(Safetensors, OtherDTypesAndAnyHeaderLengthAreFine) {
  const std::string entries =
      entry("mask", "BOOL", "3", "0,3") + "," + entry("q", "F4", "4", "3,5");
  // A length of 0x280 starts the file as a pickle starts, and 0x213C as a web page does.
  for (const std::size_t length : {0x280, 0x213C}) {
    std::string header = "{" + entries + "}";
    header.resize(length, ' ');
    EXPECT_EQ(read_section(folder.put("x", safetensors(header, "12345")), "model").size(), 2U);
  }
}

TEST_F(Safetensors, AFileCutAnywhereSaysSo) {
  EXPECT_TRUE(rejects("", "is empty"));
  for (std::size_t length = 1; length < good.size(); ++length) {
    ASSERT_TRUE(rejects(good.substr(0, length), "is cut short")) << length;
  }
  EXPECT_TRUE(rejects(good + "x", "describes only"));
}

TEST_F(Safetensors, ImpostorsAreNamed) {
  EXPECT_TRUE(rejects(std::string(kLfsPointer), "Git LFS pointer"));
  EXPECT_TRUE(rejects("\xEF\xBB\xBF" + std::string(kLfsPointer), "git lfs pull"));
  EXPECT_TRUE(rejects("PK\x03\x04\0\0\x08\x08\0\0\0\0"s, "pickle"));
  EXPECT_TRUE(rejects("\x80\x02\x8a\x0al\xfc\x9c\x46\xf9 j"s, "pickle"));
  EXPECT_TRUE(rejects("<!DOCTYPE html><html>", "web page"));
  EXPECT_TRUE(rejects("Invalid username or password.", "is no safetensors file"));
}

TEST_F(Safetensors, ADamagedHeaderIsRefused) {
  EXPECT_TRUE(rejects(safetensors("{\"a\":", ""), "broken JSON"));
  EXPECT_TRUE(rejects(safetensors("[]", ""), "not an object"));
  EXPECT_TRUE(rejects(file("\"a\":" + std::string(100'000, '['), 0), "nested"));
  EXPECT_TRUE(rejects(file("\"a\":3", 0), "\"a\" no valid dtype"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "-1", "0,4"), 4), "no valid"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "1.5", "0,4"), 4), "no valid"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "1", "4,0"), 4), "no valid"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "1", "0,18446744073709551615"), 4), "no valid"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "4294967296,4294967296", "0,0"), 0), "too many"));
  EXPECT_TRUE(rejects(file(entry("a", "F32", "2", "0,4"), 4), "4 bytes, but [2] of F32 takes 8"));
  const std::string first = entry("a", "F32", "2", "0,8") + ",";
  EXPECT_TRUE(rejects(file(first + entry("b", "F32", "2", "4,12"), 12), "\"b\" overlaps"));
  EXPECT_TRUE(rejects(file(first + entry("b", "F32", "1", "12,16"), 16), "follows a gap"));
  EXPECT_TRUE(rejects(file(first + entry("a", "F32", "1", "8,12"), 12), "twice"));
}

TEST_F(Safetensors, NoChangedByteLeadsOutsideTheFile) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes = good;
    bytes[random() % bytes.size()] =
        static_cast<char>(trial % 2 == 0 ? random() : '0' + (random() % 10));
    const std::string path = folder.put("changed", bytes);
    try {
      for (const auto& [name, tensor] : read_section(path, "model")) {
        ASSERT_TRUE(tensor.bytes == 0 || tensor.begin + tensor.bytes <= bytes.size());
      }
    } catch (const Error& error) {
      ASSERT_TRUE(mentions(error.what(), {path}));
    }
  }
}

TEST_F(Safetensors, AnIndexListsFilesInItsFolder) {
  folder.put("blobs/1234", good);
  std::filesystem::create_symlink("blobs/1234", folder.path() / "part é.safetensors");
  const auto index = [](const std::string& map) { return R"({"weight_map":{)" + map + "}}"; };
  const std::string path =
      folder.put("model.safetensors.index.json",
                 "\xEF\xBB\xBF" + index("\r\n\"a\":\"part é.safetensors\"\r\n"));
  EXPECT_EQ(read_section(folder.path(), "model").at("a").shape, (Shape{2, 2}));
  EXPECT_EQ(read_section(path, "model").size(), 1U);

  constexpr ErrorCode kBad = ErrorCode::bad_file;
  EXPECT_TRUE(rejects_index(index(R"("a":"gone.safetensors")"), ErrorCode::io, "gone.safetensors"));
  EXPECT_TRUE(rejects_index(index(R"("z":"blobs/1234")"), kBad, "does not hold it"));
  EXPECT_TRUE(rejects_index(index(R"("a":"blobs/../../x")"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index(index(R"("a":"/x")"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index(index(R"("a":7)"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index("{}", kBad, "no weight_map"));
  EXPECT_TRUE(rejects_index(std::string(kLfsPointer), kBad, "Git LFS pointer"));
}

TEST_F(Safetensors, AHugeHeaderIsRefusedUnread) {
  std::string start = file("", 0);
  start[3] = 6;
  EXPECT_TRUE(rejects(start, "over the limit of 100000000"));
}

TEST_F(Safetensors, PyTorchsPiecesMustFillATensorExactly) {
  const auto put = [&](int shard, const std::string& corner, const std::string& shape, int bytes) {
    const std::string places =
        R"("__metadata__":{"DCP_SHARDING_INFO":"{\"w\":{\"saved_offsets\":[)" + corner + "]}}\"},";
    return folder.put("shard-" + std::to_string(shard) + ".safetensors",
                      file(places + entry("w", "U8", shape, "0," + std::to_string(bytes)), bytes));
  };
  const auto says = [&](const std::filesystem::path& path, const std::string& cause) {
    return fails(ErrorCode::bad_file, {cause}, [&] { read_section(path, "model"); });
  };
  put(1, "0,0", "1,3", 3);
  EXPECT_TRUE(says(put(2, "1,0", "1,2", 2), "do not cover"));
  EXPECT_TRUE(says(folder.path(), "do not cover its shape [2, 3]"));
  put(3, "1,1", "1,1", 1);
  EXPECT_TRUE(says(folder.path(), "overlap"));
  put(3, "9223372036854775807,1", "1,1", 1);
  EXPECT_TRUE(says(folder.path(), "further than any tensor"));
  put(3, "1,2", "1,1", 1);
  put(4, "1,2", "1,1", 1);
  EXPECT_EQ(read_section(folder.path(), "model").at("w").shape, (Shape{2, 3}));
}

TEST_F(Safetensors, AFolderOfPicklesIsNamed) {
  for (const std::string name : {"__0_0.distcp", "model.pt", "pytorch_model.bin"}) {
    const std::filesystem::path path =
        folder.put(std::filesystem::path(name + "-only") / name, "PK\x03\x04");
    EXPECT_TRUE(fails(ErrorCode::io, {"pickles such as " + name},
                      [&] { read_section(path.parent_path(), "model"); }));
  }
}

TEST(ProgressLine, IsRewrittenWipedAndQuietForShortWork) {
  const Scratch folder;
  const std::string path = folder.path() / "terminal";
  std::FILE* out = std::fopen(path.c_str(), "w");
  if (out == nullptr) FAIL() << "cannot open " << path;
  detail::ProgressLine(out, "short", std::chrono::hours(1)).show(1, 2);
  detail::ProgressLine(out, "saving", {}).show(512, 2048);
  std::fclose(out);
  EXPECT_TRUE(read_file(path).starts_with("\rsaving: 25% of 2.0 KiB, "));
  EXPECT_TRUE(read_file(path).ends_with("   \r"));
}

TEST_F(Safetensors, WhatIsMissingIsNamed) {
  const auto read_folder = [&] { read_section(folder.path(), "model"); };
  EXPECT_TRUE(fails(ErrorCode::io, {"neither model.safetensors nor"}, read_folder));
  folder.put("pytorch_model.bin", "PK");
  EXPECT_TRUE(fails(ErrorCode::io, {"pickles"}, read_folder));
  std::filesystem::create_symlink("nowhere", folder.path() / "model.safetensors");
  EXPECT_TRUE(fails(ErrorCode::io, {"No such file", "symbolic link"}, read_folder));
  const std::string pipe = folder.path() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(fails(ErrorCode::io, {"not a regular file"}, [&] { read_section(pipe, "model"); }));
}

TEST_F(Safetensors, ANameThatAHeaderHasTwiceIsRefused) {
  const std::string once = entry("a", "F32", "1", "0,4");
  EXPECT_TRUE(rejects(file(once + "," + once, 4), "names \"a\" twice"));
  EXPECT_TRUE(
      rejects(file(once + "," + entry("\\u0061", "I32", "1", "0,4"), 4), "names \"a\" twice"));
  EXPECT_TRUE(rejects(file(entry("a", "F4", "3", "0,2"), 2), "takes 12 bits"));
}

TEST_F(Safetensors, OtherFormatsAreCalledWhatTheyAre) {
  const std::string rest(200, ' ');
  EXPECT_TRUE(rejects("\x93NUMPY\x01\x00v\x00{'descr': '<f4'"s + rest, "is a NumPy .npy file"));
  EXPECT_TRUE(rejects("\x89HDF\r\n\x1A\n\0"s + rest, "is an HDF5 file"));
  EXPECT_TRUE(rejects("GGUF\x03\0\0\0"s + rest, "is a GGUF file"));
  EXPECT_TRUE(
      rejects("PK\x03\x04" + rest.substr(0, 26) + "arr_0.npy" + rest, "is a NumPy .npz file"));
}

TEST_F(Safetensors, TwoSetsOfWeightsInAFolderAreRefusedByName) {
  const auto has_two = [&](std::initializer_list<std::string> parts) {
    return fails(ErrorCode::bad_file, parts, [&] { read_section(folder.path(), "model"); });
  };
  const auto index_to = [&](const std::string& name) {
    return folder.put("model.safetensors.index.json", R"({"weight_map": {"a": ")" + name + "\"}}");
  };
  folder.put("model.safetensors", good);
  index_to("model.safetensors");
  EXPECT_EQ(read_section(folder.path(), "model").count("a"), 1U);
  for (const std::string name : {"newer.safetensors", "model-00001-of-00001.safetensors"}) {
    folder.put(name, good);
    const std::filesystem::path index = index_to(name);
    EXPECT_TRUE(has_two({"two sets of weights, model.safetensors and model.safetensors.index.json",
                         "give the path"}));
    EXPECT_EQ(read_section(index, "model").at("a").file, folder.path() / name);
  }
  remove(folder.path() / "model.safetensors.index.json");
  EXPECT_TRUE(has_two({"model.safetensors and model-00001-of-00001.safetensors"}));

  folder.put("shard-00001-model-00001-of-00001.safetensors", good);
  EXPECT_TRUE(has_two({"model.safetensors and shard-00001"}));
  remove(folder.path() / "model.safetensors");
  const std::filesystem::path second =
      folder.put("shard-00001-model-00001-of-00002.safetensors", good);
  EXPECT_TRUE(
      has_two({"two sets", "shard-*-of-00001.safetensors and shard-*-of-00002.safetensors"}));
  remove(second);
  folder.put("shard-00002-model-00001-of-00001.safetensors",
             safetensors({{"a", {2, 2}, DType::f32, {1, 2, 3, 5}}}));
  EXPECT_TRUE(has_two({"shard-00001", "shard-00002", "different values", "\"a\""}));
}

TEST_F(Safetensors, WeightsUnderAnotherNameAreNamedWithTheWayToLoadThem) {
  for (const std::string name : {"adapter_model.safetensors", "diffusion_pytorch_model.safetensors",
                                 "model.fp16.safetensors", "model.safetensors.index.fp16.json"}) {
    Scratch own;
    own.put("training_args.bin", "PK");
    const std::filesystem::path path = own.put(name, good);
    EXPECT_TRUE(fails(ErrorCode::io, {"it has " + name, "give the path " + path.string()},
                      [&] { read_section(own.path(), "model"); }));
  }
}

}  // namespace
}  // namespace meshard::test
