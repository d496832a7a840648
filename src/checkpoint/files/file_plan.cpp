#include "checkpoint/files/file_plan.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/files/json_file.hpp"
#include "checkpoint/files/safetensors.hpp"
#include "core/arithmetic.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {
namespace {

using Numbers = std::vector<std::size_t>;

/// No tensor is divided, so a file of one may be longer.
std::vector<Numbers> assign_to_files(std::span<const Item> items, const Numbers& numbers,
                                     std::uint64_t file_bytes) {
  std::vector<Numbers> files(1);
  std::uint64_t data = 0;
  std::uint64_t header = 0;
  for (const std::size_t number : numbers) {
    const Item& item = items[number];
    // At most, with every letter escaped.
    const std::uint64_t entry = (6 * item.name.size()) + (20 * item.shape.size()) + 128;
    if (!files.back().empty() &&
        (data + item.bytes() > file_bytes || header + entry > kLongestHeader - kPage)) {
      files.emplace_back();
      data = header = 0;
    }
    files.back().push_back(number);
    data += item.bytes();
    header += entry;
  }
  return files;
}

void add_tensor_file(FilePlan& plan, std::span<const Item> items, Numbers numbers,
                     const std::string& name) {
  // The widest first, so that all are aligned without the gaps that the format forbids.
  std::ranges::sort(numbers, {}, [&](std::size_t number) {
    return std::pair(-static_cast<int>(size_of(items[number].dtype)), number);
  });
  std::string header(sizeof(std::uint64_t), '\0');
  header += R"({"__metadata__":{"format":"pt","meshard":"2"})";
  std::uint64_t end = 0;
  for (const std::size_t number : numbers) {
    const Item& item = items[number];
    const bool in_halves = item.dtype == DType::c128;
    Shape shape = item.shape;
    if (in_halves) {
      shape.push_back(2);
      // A reader counts the elements of this shape.
      static_cast<void>(element_count(shape));
    }
    plan.arrays[number] = {plan.headers.size(), end, item.shape, item.dtype, item.name};
    header +=
        fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                    Json(item.name).dump(), stored_name_of(in_halves ? DType::f64 : item.dtype),
                    join(shape, ","), end, end + item.bytes());
    end += item.bytes();
  }
  header += '}';
  header.resize(round_up(header.size(), kCacheLine), ' ');
  const std::uint64_t length = header.size() - sizeof(length);
  std::memcpy(header.data(), &length, sizeof(length));

  const std::size_t file = plan.blocks.add_file(name, header.size() + end);
  for (const std::size_t number : numbers) {
    const Item& item = items[number];
    const std::uint64_t begin = plan.arrays[number].begin += header.size();
    if (is_castable_float(item.dtype) || is_complex(item.dtype)) {
      plan.floats.push_back({file, begin, begin + item.bytes(), item.dtype, item.is_trained,
                             item.section, item.name});
    }
  }
  plan.arrays.push_back({.file = file, .shape = {std::ssize(header)}, .name = "a header"});
  plan.manifest.files[name] = {.bytes = header.size() + end,
                               .header_bytes = header.size(),
                               .header_checksum = checksum_of(header)};
  plan.headers.push_back(std::move(header));
}

void list_small_file(FilePlan& plan, const std::string& name, std::string bytes) {
  const std::uint64_t block_bytes = plan.manifest.block_bytes;
  Manifest::Listed& listed = plan.manifest.files[name];
  listed.bytes = bytes.size();
  for (std::size_t done = 0; done < bytes.size(); done += block_bytes) {
    listed.checksums.push_back(checksum_of(std::string_view(bytes).substr(done, block_bytes)));
  }
  plan.small_files[name] = std::move(bytes);
}

void add_section(FilePlan& plan, std::span<const Item> items, const std::string& section,
                 const std::vector<Numbers>& files) {
  const std::string stem = plan.manifest.stem_of(section);
  Json index = {{"weight_map", Json::object()}};
  std::uint64_t total = 0;
  for (std::size_t file = 0; file < files.size(); ++file) {
    const std::string name = files.size() == 1 ? stem + ".safetensors"
                                               : fmt::format("{}-{:05}-of-{:05}.safetensors", stem,
                                                             file + 1, files.size());
    add_tensor_file(plan, items, files[file], name);
    plan.manifest.sections[section].files.push_back(name);
    if (files.size() == 1) return;
    for (const std::size_t number : files[file]) {
      index["weight_map"][items[number].name] = std::filesystem::path(name).filename();
      total += items[number].bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  list_small_file(plan, index_name_of(stem), index.dump(2) + "\n");
}

}  // namespace

FilePlan::FilePlan(std::span<const Item> items, std::uint64_t block_bytes, std::uint64_t file_bytes)
    : blocks(block_bytes), arrays(items.size()) {
  manifest.block_bytes = block_bytes;
  std::map<std::string, Numbers> by_section;
  for (std::size_t number = 0; number < items.size(); ++number) {
    const Item& item = items[number];
    Manifest::Section& section = manifest.sections[item.section];
    const bool is_extra = item.kind != Item::Kind::tensor;
    by_section[is_extra ? kExtraSection : item.section].push_back(number);
    if (is_extra) section.extra_state[item.name] = item.rank_sizes;
    if (!item.row_counts.empty()) section.rows[item.name] = item.row_counts;
    if (item.dtype == DType::c128) section.c128.push_back(item.name);
    for (const std::string& alias : item.aliases) section.aliases[alias] = item.name;
  }
  for (const auto& [section, numbers] : by_section) {
    add_section(*this, items, section, assign_to_files(items, numbers, file_bytes));
  }
}

void FilePlan::add_small_file(const std::string& name, std::string bytes) {
  if (name.empty() || name.starts_with('.') ||
      name.find_first_of("/\0", 0, 2) != std::string::npos || !is_utf8(name)) {
    refuse(
        "\"{}\" cannot name a file of a checkpoint: use UTF-8, without a slash or a dot in front",
        name);
  }
  if (name == kManifestName || name == kSettingsName || manifest.files.contains(name) ||
      subfolders_of(manifest).contains(name)) {
    refuse("the checkpoint has a file or folder {} of its own; choose another name", name);
  }
  list_small_file(*this, name, std::move(bytes));
}

void FilePlan::add_settings(const StoredSettings& settings) {
  if (!settings.empty()) list_small_file(*this, kSettingsName, settings_to_text(settings));
}

void FilePlan::flag_not_finite(std::size_t file, std::uint64_t begin,
                               std::span<const std::byte> bytes,
                               std::span<std::uint64_t> results) const {
  const std::uint64_t end = begin + bytes.size();
  auto tensor = std::ranges::upper_bound(
      floats, std::pair(file, begin), {},
      [](const FloatTensor& each) { return std::pair(each.file, each.end); });
  for (; tensor != floats.end() && tensor->file == file && tensor->begin < end; ++tensor) {
    const std::uint64_t first = std::max(begin, tensor->begin);
    if (!kernels::host::are_finite(bytes.subspan(first - begin, std::min(end, tensor->end) - first),
                                   tensor->dtype)) {
      results[blocks.count() + (tensor - floats.begin())] = 1;
    }
  }
}

Manifest FilePlan::finished_manifest(std::span<const std::uint64_t> results) const {
  Manifest whole = manifest;
  for (std::size_t number = 0; number < blocks.count(); ++number) {
    whole.files[blocks.names()[blocks.block(number).file]].checksums.push_back(results[number]);
  }
  for (std::size_t number = 0; number < floats.size(); ++number) {
    if (results[blocks.count() + number] == 0) continue;
    Manifest::Section& section = whole.sections[floats[number].section];
    section.not_finite.push_back(floats[number].name);
    if (floats[number].is_trained) section.diverged.push_back(floats[number].name);
  }
  return whole;
}

std::uint64_t default_block_bytes(std::uint64_t file_system_block) {
  constexpr std::uint64_t kLeast = std::uint64_t{2} << 20;
  const std::uint64_t bytes = round_up(kLeast, std::lcm(file_system_block, Manifest::kLeastBlock));
  return Manifest::is_block_size(bytes) ? bytes : kLeast;
}

bool is_utf8(const std::string& text) {
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter < 0x80; })) return true;
  try {
    return !Json(text).dump().empty();
  } catch (const Json::exception&) {
    return false;
  }
}

}  // namespace meshard::detail
