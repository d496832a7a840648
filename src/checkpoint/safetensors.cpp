#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoint/file.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

using Json = nlohmann::json;

constexpr std::uint64_t kLongestJson = 100'000'000;  // The format's own limit for a header.
constexpr int kDeepestJson = 32;

struct Format {
  std::string_view name;
  DType dtype;
};

constexpr std::array<Format, 16> kFormats = {{{"F64", DType::f64},
                                              {"F32", DType::f32},
                                              {"F16", DType::f16},
                                              {"BF16", DType::bf16},
                                              {"I8", DType::i8},
                                              {"U8", DType::u8},
                                              {"I16", DType::i16},
                                              {"U16", DType::u16},
                                              {"I32", DType::i32},
                                              {"U32", DType::u32},
                                              {"I64", DType::i64},
                                              {"U64", DType::u64},
                                              {"BOOL", DType::boolean},
                                              {"F8_E4M3", DType::f8_e4m3},
                                              {"F8_E5M2", DType::f8_e5m2},
                                              {"C64", DType::c64}}};

template <class... Args>
[[noreturn]] void reject(const File& file, fmt::format_string<Args...> text, Args&&... args) {
  fail(ErrorCode::bad_file, "{} {}", file.name(), fmt::format(text, std::forward<Args>(args)...));
}

/// Names the files that people get in place of weights.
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

Json read_json_object(const File& file, std::uint64_t offset, std::uint64_t length) {
  const std::string text = file.read_text(offset, length);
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

/// `begin` still counts from the start of the data.
StoredTensor parse_entry(const File& file, const std::string& name, const Json& entry) {
  const auto dtype = entry.find("dtype");
  const auto shape = sizes_in(entry, "shape");
  const auto offsets = sizes_in(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !offsets || offsets->size() != 2 ||
      (*offsets)[0] > (*offsets)[1]) {
    reject(file, "gives \"{}\" no valid dtype, shape and data_offsets", name);
  }
  StoredTensor tensor{.file = file.name(),
                      .dtype_name = dtype->get<std::string>(),
                      .dtype = {},
                      .shape = *shape,
                      .begin = static_cast<std::uint64_t>((*offsets)[0]),
                      .bytes = static_cast<std::uint64_t>((*offsets)[1] - (*offsets)[0])};
  std::uint64_t count = 0;
  try {
    count = element_count(tensor.shape);
  } catch (const Error& error) {
    reject(file, "gives \"{}\" a bad shape: {}", name, error.what());
  }
  for (const Format& format : kFormats) {
    if (format.name != tensor.dtype_name) continue;
    tensor.dtype = format.dtype;
    if (count * size_of(format.dtype) != tensor.bytes) {
      reject(file, "gives \"{}\" {} bytes, but [{}] of {} takes {}", name, tensor.bytes,
             join(tensor.shape), format.name, count * size_of(format.dtype));
    }
  }
  return tensor;
}

/// The tensors must fill the data exactly. This also catches a name that is given twice.
void check_tiling(const File& file, const StoredTensors& tensors, std::uint64_t data_begin) {
  std::vector<const StoredTensors::value_type*> order;
  for (const auto& entry : tensors) {
    if (entry.second.bytes > 0) order.push_back(&entry);
  }
  std::sort(order.begin(), order.end(), [](const auto* left, const auto* right) {
    return left->second.begin < right->second.begin;
  });
  std::uint64_t end = 0;
  for (const auto* entry : order) {
    if (entry->second.begin != end) {
      reject(file, "is damaged: the data of \"{}\" {}", entry->first,
             entry->second.begin < end ? "overlaps another tensor's" : "follows a gap");
    }
    end += entry->second.bytes;
  }
  if (data_begin + end > file.size()) {
    reject(file, "is cut short: it has {} bytes, but its header describes {}; copy it again",
           file.size(), data_begin + end);
  }
  if (data_begin + end < file.size()) {
    reject(file, "is damaged: it has {} bytes, but its header describes only {}", file.size(),
           data_begin + end);
  }
}

bool stays_in_folder(const std::filesystem::path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::none_of(name.begin(), name.end(), [](const auto& part) { return part == ".."; });
}

}  // namespace

StoredTensors read_header(const std::filesystem::path& path) {
  const File file(path);
  reject_impostors(file);
  std::uint64_t length = 0;
  if (file.size() < sizeof(length)) reject(file, "is cut short: it has {} bytes", file.size());
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kLongestJson) {
    reject(file, "is no safetensors file: its header would take {} bytes, over the limit of {}",
           length, kLongestJson);
  }
  const std::uint64_t data_begin = sizeof(length) + length;
  if (data_begin > file.size()) {
    reject(file, "is cut short: it has {} bytes, but its header alone takes {}; copy it again",
           file.size(), data_begin);
  }

  StoredTensors tensors;
  const Json header = read_json_object(file, sizeof(length), length);
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.emplace(name, parse_entry(file, name, entry));
  }
  check_tiling(file, tensors, data_begin);
  for (auto& [name, tensor] : tensors) tensor.begin += data_begin;
  return tensors;
}

StoredTensors read_index(const std::filesystem::path& path) {
  const File file(path);
  reject_impostors(file);
  if (file.size() > kLongestJson) reject(file, "is too long for an index");
  const Json index = read_json_object(file, 0, file.size());
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) reject(file, "is no index: it has no weight_map");

  std::map<std::string, StoredTensors> headers;
  StoredTensors tensors;
  for (const auto& [name, place] : map->items()) {
    if (!place.is_string() || !stays_in_folder(place.get<std::string>())) {
      reject(file, "puts \"{}\" in {:.200}, which is no file inside its folder", name,
             place.dump());
    }
    const auto [header, is_new] = headers.try_emplace(place.get<std::string>());
    if (is_new) header->second = read_header(path.parent_path() / header->first);
    auto tensor = header->second.extract(name);
    if (!tensor) reject(file, "puts \"{}\" in {}, which does not hold it", name, header->first);
    tensors.insert(std::move(tensor));
  }
  return tensors;
}

}  // namespace meshard::detail
