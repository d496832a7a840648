#include "support/files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>

#include "support/reference.hpp"

namespace meshard::test {

std::filesystem::path test_data() {
  const char* folder = std::getenv("TEST_DATA");
  return folder != nullptr ? folder : TEST_DATA;
}

Scratch::Scratch() {
  std::string name = std::filesystem::temp_directory_path() / "meshard modèle XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path Scratch::put(const std::string& name, std::string_view bytes) {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

std::vector<std::string> files_below(const std::filesystem::path& folder) {
  std::set<std::string> paths;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) paths.insert(entry.path().lexically_relative(folder));
  }
  return {paths.begin(), paths.end()};
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

std::string safetensors(const std::vector<TensorValues>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const TensorValues& tensor : tensors) {
    const std::size_t begin = data.size();
    data.resize(begin + (tensor.values.size() * size_of(tensor.dtype)));
    write(tensor.values, View(&data[begin], tensor.values.size(), tensor.dtype));
    std::string dtype(name_of(tensor.dtype));
    std::transform(dtype.begin(), dtype.end(), dtype.begin(),
                   [](char letter) { return std::toupper(letter); });
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          tensor.name, dtype, fmt::join(tensor.shape, ","), begin, data.size());
  }
  return safetensors(header + "}", data);
}

std::string safetensors(std::string_view header, std::string_view data) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(header.size() >> shift);
  return bytes.append(header).append(data);
}

}  // namespace meshard::test
