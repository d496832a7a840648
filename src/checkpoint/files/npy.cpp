// A .npy file has a magic string, a version, the header's length, the header, and then the data.
// The header is a Python dict: {'descr': '<f8', 'fortran_order': False, 'shape': (5, 3), }

#include "checkpoint/files/npy.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/files/json_file.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Only a structured dtype, which is refused anyway, needs more than a few hundred bytes.
constexpr std::uint64_t kLongestNpyHeader = std::uint64_t{1} << 20;

constexpr std::array<std::pair<std::string_view, DType>, 14> kNpyTypes = {{{"b1", DType::boolean},
                                                                           {"i1", DType::i8},
                                                                           {"i2", DType::i16},
                                                                           {"i4", DType::i32},
                                                                           {"i8", DType::i64},
                                                                           {"u1", DType::u8},
                                                                           {"u2", DType::u16},
                                                                           {"u4", DType::u32},
                                                                           {"u8", DType::u64},
                                                                           {"f2", DType::f16},
                                                                           {"f4", DType::f32},
                                                                           {"f8", DType::f64},
                                                                           {"c8", DType::c64},
                                                                           {"c16", DType::c128}}};

bool has_npy_magic(const File& file) {
  return file.size() >= kNpyMagic.size() && file.read_text(0, kNpyMagic.size()) == kNpyMagic;
}

class NpyHeaderParser {
 public:
  NpyHeaderParser(const File& file, std::string_view text) : file_(file), rest_(text) {}

  StoredTensor parse() {
    StoredTensor tensor;
    std::set<std::string_view> keys;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      if (!keys.insert(key).second) reject(file_, "has '{}' twice in its header", key);
      expect(":");
      if (key == "descr") {
        read_dtype(tensor);
      } else if (key == "fortran_order") {
        tensor.is_column_major = accept("True");
        if (!tensor.is_column_major) expect("False");
      } else if (key == "shape") {
        tensor.shape = read_shape();
      } else {
        reject(file_, "has the unknown key '{}' in its header", key);
      }
      if (!accept(",") && !rest_.starts_with('}')) reject_syntax("a comma");
    }
    skip_blanks();
    if (!rest_.empty()) reject_syntax("its end");
    for (const std::string_view key : {"descr", "fortran_order", "shape"}) {
      if (!keys.contains(key)) reject(file_, "has no '{}' in its header", key);
    }
    return tensor;
  }

 private:
  [[noreturn]] void reject_syntax(std::string_view expected) const {
    reject(file_, "has a damaged header: expected {}, but found \"{}\"", expected,
           rest_.substr(0, 24));
  }

  void skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_blanks();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) reject_syntax(token);
  }

  std::string_view quoted() {
    skip_blanks();
    const bool opens = rest_.starts_with('\'') || rest_.starts_with('"');
    const std::size_t end = opens ? rest_.find(rest_[0], 1) : std::string_view::npos;
    if (end == std::string_view::npos) reject_syntax("a text in quotes");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(1, end - 1);
  }

  Shape read_shape() {
    Shape shape;
    expect("(");
    while (!accept(")")) {
      const std::size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
      const std::optional size = parse_number<std::int64_t>(rest_.substr(0, digits));
      if (!size) reject_syntax("a size from 0 to 2^63 - 1");
      shape.push_back(*size);
      rest_.remove_prefix(digits);
      accept("L");  // Python 2 wrote its long integers so.
      if (!accept(",") && !rest_.starts_with(')')) reject_syntax("a comma");
    }
    return shape;
  }

  void read_dtype(StoredTensor& tensor) {
    if (accept("[")) {
      reject(file_, "has a structured dtype; save each field as an array of its own");
    }
    const std::string_view descr = quoted();
    const bool has_order = descr.starts_with('<') || descr.starts_with('>');
    const bool has_prefix = has_order || descr.starts_with('|') || descr.starts_with('=');
    const std::string_view type = descr.substr(has_prefix ? 1 : 0);
    if (type.starts_with('O')) {
      reject(file_, "holds pickled Python objects; save an array of numbers instead");
    }
    const auto* known = std::ranges::find(kNpyTypes, type, [](auto& each) { return each.first; });
    if (known == kNpyTypes.end()) {
      reject(file_, "has the dtype '{}', which meshard lacks; convert it with astype", descr);
    }
    if (!has_order && size_of(known->second) > 1) {
      reject(file_, "has the dtype '{}', which does not give its byte order", descr);
    }
    tensor.dtype = known->second;
    tensor.dtype_name = known->second == DType::c128 ? "C128" : stored_name_of(known->second);
    tensor.is_big_endian = descr.starts_with('>');
  }

  const File& file_;
  std::string_view rest_;
};

/// Where the header's text begins and ends.
std::pair<std::uint64_t, std::uint64_t> locate_npy_header(const File& file) {
  const auto need = [&](std::uint64_t bytes) {
    if (file.size() >= bytes) return;
    reject(file, "is cut short: it has {} bytes, but its header alone takes {}; copy it again",
           file.size(), bytes);
  };
  std::array<std::uint8_t, 2> version{};
  constexpr std::size_t kLengthAt = kNpyMagic.size() + sizeof(version);
  need(kLengthAt);
  file.read(kNpyMagic.size(), std::as_writable_bytes(std::span(version)));
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    reject(file, "has the .npy version {}.{}, but meshard reads 1.0, 2.0 and 3.0", version[0],
           version[1]);
  }
  const std::size_t width = version[0] == 1 ? 2 : 4;
  need(kLengthAt + width);
  std::uint64_t length = 0;
  file.read(kLengthAt, std::as_writable_bytes(std::span(&length, 1)).first(width));
  if (length > kLongestNpyHeader) {
    reject(file, "has a header of {} bytes, over the limit of {}", length, kLongestNpyHeader);
  }
  need(kLengthAt + width + length);
  return {kLengthAt + width, kLengthAt + width + length};
}

}  // namespace

bool is_npy(const std::filesystem::path& path) {
  if (path.extension() == ".npy") return true;
  return path.extension() != ".safetensors" && has_npy_magic(File(path));
}

StoredTensors read_npy(const std::filesystem::path& path) {
  const File file(path);
  if (!has_npy_magic(file)) {
    reject_impostors(file);
    reject(file, "is no .npy file: it lacks NumPy's header; write it with numpy.save, not tofile");
  }
  const auto [begin, end] = locate_npy_header(file);
  const std::string header = file.read_text(begin, end - begin);
  StoredTensor tensor = NpyHeaderParser(file, header).parse();
  tensor.file = file.name();
  tensor.begin = end;
  tensor.is_nameless = true;
  try {
    tensor.bytes = element_count(tensor.shape) * size_of(tensor.dtype.value_or(DType::u8));
  } catch (const Error& error) {
    reject(file, "has a bad shape: {}", error.what());
  }
  if (end + tensor.bytes > file.size()) {
    reject(file, "is cut short: it has {} bytes, but its header describes {}; copy it again",
           file.size(), end + tensor.bytes);
  }
  if (end + tensor.bytes < file.size()) {
    reject(file, "has {} bytes, but its header describes only {}; save one array to each file",
           file.size(), end + tensor.bytes);
  }
  return {{path.stem().string(), std::move(tensor)}};
}

}  // namespace meshard::detail
