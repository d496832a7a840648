#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>

#include "checkpoint/catalog.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

using detail::read_catalog;
using namespace std::string_literals;

class Safetensors : public testing::Test {
 protected:
  testing::AssertionResult rejects(const std::string& bytes, const std::string& cause) {
    const std::string path = folder.put("model.safetensors", bytes);
    return fails(ErrorCode::bad_file, {path, cause}, [&] { read_catalog(folder.path(), "model"); });
  }

  testing::AssertionResult rejects_index(const std::string& text, ErrorCode code,
                                         const std::string& cause) {
    folder.put("model.safetensors.index.json", text);
    return fails(code, {cause}, [&] { read_catalog(folder.path(), "model"); });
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
  const auto tensors = read_catalog(folder.put("any name.st", good), "model");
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
    EXPECT_EQ(read_catalog(folder.put("x", safetensors(header, "12345")), "model").size(), 2U);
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
  EXPECT_TRUE(rejects(file(first + entry("a", "F32", "1", "8,12"), 12), "is damaged"));
}

TEST_F(Safetensors, NoChangedByteLeadsOutsideTheFile) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes = good;
    bytes[random() % bytes.size()] =
        static_cast<char>(trial % 2 == 0 ? random() : '0' + (random() % 10));
    const std::string path = folder.put("changed", bytes);
    try {
      for (const auto& [name, tensor] : read_catalog(path, "model")) {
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
  EXPECT_EQ(read_catalog(folder.path(), "model").at("a").shape, (Shape{2, 2}));
  EXPECT_EQ(read_catalog(path, "model").size(), 1U);

  constexpr ErrorCode kBad = ErrorCode::bad_file;
  EXPECT_TRUE(rejects_index(index(R"("a":"gone.safetensors")"), ErrorCode::io, "gone.safetensors"));
  EXPECT_TRUE(rejects_index(index(R"("z":"blobs/1234")"), kBad, "does not hold it"));
  EXPECT_TRUE(rejects_index(index(R"("a":"blobs/../../x")"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index(index(R"("a":"/x")"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index(index(R"("a":7)"), kBad, "no file inside its folder"));
  EXPECT_TRUE(rejects_index("{}", kBad, "no weight_map"));
  EXPECT_TRUE(rejects_index(std::string(kLfsPointer), kBad, "Git LFS pointer"));
}

TEST_F(Safetensors, WhatIsMissingIsNamed) {
  const auto read_folder = [&] { read_catalog(folder.path(), "model"); };
  EXPECT_TRUE(fails(ErrorCode::io, {"neither model.safetensors nor"}, read_folder));
  folder.put("pytorch_model.bin", "PK");
  EXPECT_TRUE(fails(ErrorCode::io, {"pickles"}, read_folder));
  std::filesystem::create_symlink("nowhere", folder.path() / "model.safetensors");
  EXPECT_TRUE(fails(ErrorCode::io, {"No such file", "symbolic link"}, read_folder));
  const std::string pipe = folder.path() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(fails(ErrorCode::io, {"not a regular file"}, [&] { read_catalog(pipe, "model"); }));
}

}  // namespace
}  // namespace meshard::test
