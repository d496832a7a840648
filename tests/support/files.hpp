#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "meshard/dtype.hpp"
#include "meshard/shape.hpp"

namespace meshard::test {

/// tests/data of the checkout, or the folder that TEST_DATA names on a machine without one.
std::filesystem::path test_data();

inline const std::filesystem::path kTinyGpt2 = test_data() / "tiny-gpt2";

/// A new folder, removed at the end. Its name has a space and an accent, as users' folders do.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Returns the file's path.
  std::filesystem::path put(const std::string& name, std::string_view bytes);

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);

/// The paths of all files in a folder and its subfolders, from that folder, and sorted.
std::vector<std::string> files_below(const std::filesystem::path& folder);

struct TensorValues {
  std::string name;
  Shape shape;
  DType dtype;
  std::vector<double> values;
};

/// The bytes of a safetensors file: of float tensors, or with any header at all.
std::string safetensors(const std::vector<TensorValues>& tensors);
std::string safetensors(std::string_view header, std::string_view data);

inline constexpr std::string_view kLfsPointer =
    "version https://git-lfs.github.com/spec/v1\n"
    "oid sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef\n"
    "size 352824413\n";

}  // namespace meshard::test
