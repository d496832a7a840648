#include "checkpoint/files/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "checkpoint/files/json_file.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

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

/// Dtypes that meshard has no arithmetic for, with their bits. They are read as u8.
constexpr std::array<std::pair<std::string_view, std::int64_t>, 6> kRawFormats = {
    {{"F8_E8M0", 8},
     {"F8_E4M3FNUZ", 8},
     {"F8_E5M2FNUZ", 8},
     {"F6_E2M3", 6},
     {"F6_E3M2", 6},
     {"F4", 4}}};

/// The last dimension then counts bytes. If rows do not end with a byte, it is the only one.
void read_as_bytes(const File& file, const std::string& name, std::int64_t bits,
                   StoredTensor& tensor) {
  const std::int64_t all_bits = element_count(tensor.shape) * bits;
  if (all_bits % 8 != 0 || std::cmp_not_equal(all_bits / 8, tensor.bytes)) {
    reject(file, "gives \"{}\" {} bytes, but [{}] of {} takes {} bits", name, tensor.bytes,
           join(tensor.shape), tensor.dtype_name, all_bits);
  }
  tensor.dtype = DType::u8;
  if (bits == 8) return;
  if (tensor.shape.back() * bits % 8 == 0) {
    tensor.shape.back() = tensor.shape.back() * bits / 8;
  } else {
    tensor.shape = {all_bits / 8};
  }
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
  StoredTensor tensor;
  tensor.file = file.name();
  tensor.dtype_name = dtype->get<std::string>();
  tensor.shape = *shape;
  tensor.begin = (*offsets)[0];
  tensor.bytes = (*offsets)[1] - (*offsets)[0];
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
  for (const auto& [raw_name, bits] : kRawFormats) {
    if (raw_name == tensor.dtype_name) read_as_bytes(file, name, bits, tensor);
  }
  return tensor;
}

/// The tensors must fill the data exactly.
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

void read_metadata(const File& file, const Json& header, StoredTensors& tensors) {
  const auto metadata = header.find("__metadata__");
  if (metadata == header.end()) return;
  for (auto& [name, tensor] : tensors) tensor.by_meshard = metadata->contains("meshard");
  const auto sharding = metadata->find("DCP_SHARDING_INFO");
  if (sharding == metadata->end()) return;
  if (!sharding->is_string()) reject(file, "has a DCP_SHARDING_INFO that is no text");
  const Json places = parse_object(file, sharding->get_ref<const std::string&>());
  for (auto& [name, tensor] : tensors) {
    const auto place = places.find(name);
    const auto corner = place != places.end() ? sizes_in(*place, "saved_offsets") : std::nullopt;
    if (!corner || corner->size() != tensor.shape.size()) {
      reject(file, "gives \"{}\" no valid saved_offsets", name);
    }
    tensor.corner = *corner;
  }
}

}  // namespace

std::string_view stored_name_of(DType dtype) {
  const auto* format = std::ranges::find(kFormats, dtype, &Format::dtype);
  return format != kFormats.end() ? format->name : "";
}

std::string dtype_name_of(const StoredTensor& tensor) {
  const bool is_raw = !tensor.dtype || (tensor.dtype == DType::u8 && tensor.dtype_name != "U8");
  return is_raw ? tensor.dtype_name : std::string(name_of(*tensor.dtype));
}

StoredTensors read_header(const std::filesystem::path& path) {
  const File file(path);
  reject_impostors(file);
  std::uint64_t length = 0;
  if (file.size() < sizeof(length)) reject(file, "is cut short: it has {} bytes", file.size());
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kLongestHeader) {
    reject(file, "is no safetensors file: its header would take {} bytes, over the limit of {}",
           length, kLongestHeader);
  }
  const std::uint64_t data_begin = sizeof(length) + length;
  if (data_begin > file.size()) {
    reject(file, "is cut short: it has {} bytes, but its header alone takes {}; copy it again",
           file.size(), data_begin);
  }
  return parse_header(file, file.read_text(sizeof(length), length));
}

StoredTensors parse_header(const File& file, const std::string& text) {
  const std::uint64_t data_begin = sizeof(std::uint64_t) + text.size();
  StoredTensors tensors;
  const Json header = parse_object(file, text);
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.emplace(name, parse_entry(file, name, entry));
  }
  check_tiling(file, tensors, data_begin);
  read_metadata(file, header, tensors);
  for (auto& [name, tensor] : tensors) tensor.begin += data_begin;
  return tensors;
}

StoredTensors read_index(const std::filesystem::path& path) {
  const File file(path);
  reject_impostors(file);
  if (file.size() > kLongestHeader) reject(file, "is too long for an index");
  const Json index = parse_object(file, file.read_text(0, file.size()));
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
