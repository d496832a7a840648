#include "checkpoint/files/json_file.hpp"

#include <algorithm>

namespace meshard::detail {
namespace {

constexpr int kDeepestJson = 32;

/// Nesting is bounded before parsing, because copying or printing deep JSON recurses.
void check_depth(const File& file, std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++index;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kDeepestJson) reject(file, "has JSON nested over {} deep", kDeepestJson);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
}

}  // namespace

void reject_impostors(const File& file) {
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 64));
  if (start.empty()) reject(file, "is empty");
  if (start.find("version https://git-lfs") < 4) {
    reject(file, "is a Git LFS pointer, not the data itself; fetch that with \"git lfs pull\"");
  }
  // The first bytes of a real header's length can look like anything, but its text starts with {.
  if (start.size() > 8 && start[8] == '{') return;
  if (start.starts_with("PK\x03\x04") ||
      (start[0] == '\x80' && start.size() > 1 && start[1] <= 5)) {
    reject(file, "is a PyTorch pickle, which meshard does not open; convert it to safetensors");
  }
  if (start.starts_with("<!") || start.starts_with("<html")) {
    reject(file, "is a web page, probably from a download that failed");
  }
}

Json parse_object(const File& file, std::string_view text) {
  check_depth(file, text);
  Json json;
  try {
    json = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    reject(file, "has broken JSON: {:.200}", cause.substr(cause.find("] ") + 2));
  }
  if (!json.is_object()) reject(file, "has JSON that is not an object");
  return json;
}

std::optional<std::vector<std::int64_t>> sizes_in(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<std::int64_t> sizes;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<std::int64_t>() < 0) return std::nullopt;
    sizes.push_back(item.get<std::int64_t>());
  }
  return sizes;
}

bool stays_in_folder(const std::filesystem::path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::none_of(name.begin(), name.end(), [](const auto& part) { return part == ".."; });
}

}  // namespace meshard::detail
