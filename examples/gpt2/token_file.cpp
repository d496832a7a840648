#include "token_file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <sstream>
#include <string_view>

#include "bad_input.hpp"

namespace gpt2 {
namespace {

constexpr std::string_view kHowToWrite =
    "write the ids with numpy.save, or raw with astype('<u2').tofile";

template <class Number>
Number number_at(std::string_view bytes, std::size_t offset) {
  Number number = 0;
  std::memcpy(&number, &bytes[offset], sizeof(number));
  return number;
}

/// llm.c's header is 256 int32: a magic number, a version and the number of tokens.
constexpr std::int64_t kLlmcHeader = 1024;
constexpr std::int32_t kLlmcUint16 = 20240520;
constexpr std::int32_t kLlmcUint32 = 20240801;

/// What follows a key in the Python dict of a .npy header, up to one of the `ends`.
std::string_view npy_value(std::string_view header, std::string_view key, const char* ends) {
  const std::size_t colon = header.find(':', header.find(key));
  header.remove_prefix(std::min(header.find_first_not_of(": '(", colon), header.size()));
  return header.substr(0, header.find_first_of(ends));
}

TokenLayout npy_layout(std::string_view start, const std::string& name) {
  const bool is_short = start[6] == 1;
  const std::size_t text = is_short ? 10 : 12;
  const std::size_t length =
      is_short ? number_at<std::uint16_t>(start, 8) : number_at<std::uint32_t>(start, 8);
  if (text + length > start.size())
    bad_input("{} is a .npy file whose header is cut short or too long", name);
  const std::string_view header = start.substr(text, length);
  const std::string_view dtype = npy_value(header, "'descr'", "'");
  constexpr std::array<std::string_view, 7> kDtypes = {"|u1", "<u2", "<i2", "<u4",
                                                       "<i4", "<u8", "<i8"};
  if (std::ranges::count(kDtypes, dtype) == 0) {
    bad_input("{} holds the dtype {:.40}, but token ids must be little-endian integers", name,
              dtype);
  }
  std::string sizes(npy_value(header, "'shape'", ")"));
  std::ranges::replace(sizes, ',', ' ');
  std::istringstream words(sizes);
  double count = 1;
  for (std::int64_t size = 0; words >> size;) count *= static_cast<double>(size);
  if (!(count >= 0 && count < 0x1p53))
    bad_input("{} has the impossible shape ({:.40})", name, sizes);
  if (npy_value(header, "'fortran_order'", ",}") == "True") {
    bad_input(
        "{} is in Fortran's order, so its rows are not contiguous; save numpy.ascontiguousarray of "
        "it",
        name);
  }
  return {static_cast<std::int64_t>(text + length), static_cast<std::int64_t>(count),
          dtype[2] - '0'};
}

// With GPT-2's vocabulary almost any two bytes are a token, so the wrong kind of file would train.
void check_raw(std::string_view start, std::int64_t file_bytes, const std::string& name) {
  if (start.starts_with("PK\x03\x04"))
    bad_input("{} is a NumPy .npz or PyTorch file; {}", name, kHowToWrite);
  if (file_bytes % 2 != 0) {
    bad_input("{} has {} bytes, an odd number, so it is cut short or does not hold uint16 tokens",
              name, file_bytes);
  }
  const std::size_t tokens = start.size() / 2;
  if (tokens < 64) return;
  std::array<std::size_t, 2> not_zero{};
  for (std::size_t i = 0; i < tokens; ++i)
    not_zero[i % 2] += number_at<std::uint16_t>(start, 2 * i) != 0 ? 1 : 0;
  if (not_zero[1] == 0 && not_zero[0] > tokens / 8) {
    bad_input("{} has 0 for every second token, so it holds 32 or 64-bit ids; {}", name,
              kHowToWrite);
  }
  const auto is_control = [](unsigned char byte) { return byte < ' ' && std::isspace(byte) == 0; };
  if (std::ranges::none_of(start, is_control) && start.find_first_of(" \n") != std::string::npos) {
    bad_input("{} is text, not uint16 tokens; tokenize it with fetch.py, or give it to --text",
              name);
  }
}

}  // namespace

TokenLayout find_token_layout(std::istream& file, std::int64_t file_bytes,
                              const std::string& name) {
  std::string start(std::min<std::int64_t>(file_bytes, 4096), '\0');
  file.seekg(0).read(start.data(), std::ssize(start));
  const std::int32_t magic = start.size() >= 12 ? number_at<std::int32_t>(start, 0) : 0;
  TokenLayout layout;
  if (magic == kLlmcUint16 || magic == kLlmcUint32) {
    layout = {kLlmcHeader, number_at<std::int32_t>(start, 8), magic == kLlmcUint16 ? 2 : 4};
  } else if (start.size() >= 12 && start.starts_with("\x93NUMPY")) {
    layout = npy_layout(start, name);
  } else {
    check_raw(start, file_bytes, name);
    return {0, file_bytes / 2, 2};
  }
  if (const std::int64_t described = layout.begin + (layout.count * layout.bytes);
      described != file_bytes) {
    bad_input("{} has {} bytes, but its header describes {}; copy it again", name, file_bytes,
              described);
  }
  return layout;
}

}  // namespace gpt2
