#include "checkpoint/files/json_file.hpp"

#include <algorithm>
#include <set>

namespace meshard::detail {
namespace {

constexpr std::size_t kDeepestJson = 32;

/// Reads JSON without building it. Nesting and size are bounded first, because a parsed value takes
/// many times its text, and copying or printing deep JSON recurses. The parser itself would let the
/// last of two equal keys win.
class JsonChecker final : public Json::json_sax_t {
 public:
  JsonChecker(const File& file, std::size_t most_values) : file_(file), most_values_(most_values) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) reject(file_, "names \"{}\" twice", name);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view cause = error.what();
    reject(file_, "has broken JSON: {:.200}", cause.substr(cause.find("] ") + 2));
  }

 private:
  bool count() {
    if (++values_ > most_values_)
      reject(file_, "has JSON of over {} values, which is the limit", most_values_);
    return true;
  }

  bool enter() {
    if (keys_.size() == kDeepestJson) reject(file_, "has JSON nested over {} deep", kDeepestJson);
    keys_.emplace_back();
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  const File& file_;
  std::size_t most_values_;
  std::size_t values_ = 0;
  std::vector<std::set<std::string>> keys_;  ///< Of each open object or array.
};

}  // namespace

void reject_impostors(const File& file) {
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 64));
  if (start.empty()) reject(file, "is empty");
  if (start.find("version https://git-lfs") < 4) {
    reject(file, "is a Git LFS pointer, not the data itself; fetch that with \"git lfs pull\"");
  }
  // The first bytes of a real header's length can look like anything, but its text starts with {.
  if (start.size() > 8 && start[8] == '{') return;
  if (start.starts_with("\x93NUMPY")) reject(file, "is a NumPy .npy file, so give it that ending");
  for (const auto& [magic, kind] : {std::pair{"\x89HDF", "an HDF5"},
                                    {"GGUF", "a GGUF"},
                                    {"CDF\x01", "a NetCDF"},
                                    {"CDF\x02", "a NetCDF"},
                                    {"\x1F\x8B\x08", "a gzip"}}) {
    if (start.starts_with(magic))
      reject(file, "is {} file, which meshard does not open; it reads safetensors", kind);
  }
  if (start.starts_with("PK\x03\x04") && start.find(".npy") != std::string::npos) {
    reject(file, "is a NumPy .npz file; unzip it, and load each .npy file in it");
  }
  if (start.starts_with("PK\x03\x04") ||
      (start[0] == '\x80' && start.size() > 1 && start[1] <= 5)) {
    reject(file, "is a PyTorch pickle, which meshard does not open; convert it to safetensors");
  }
  if (start.starts_with("<!") || start.starts_with("<html")) {
    reject(file, "is a web page, probably from a download that failed");
  }
}

Json parse_object(const File& file, std::string_view text, std::size_t most_values) {
  JsonChecker checker(file, most_values);
  Json::sax_parse(text, &checker);
  Json json = Json::parse(text);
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
