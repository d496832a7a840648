#include "core/printable.hpp"

#include <algorithm>
#include <bit>

namespace meshard::detail {
namespace {

/// Room for several shortened names.
constexpr std::size_t kLongestLine = 8 * kLongestPrinted;

/// The length of the UTF-8 character that the text starts with, or 0 if it is none or a control.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(text[index]); };
  if (byte(0) < 0x80) return byte(0) >= ' ' && byte(0) != 0x7F ? 1 : 0;
  const std::size_t length = std::countl_one(byte(0));
  if (byte(0) < 0xC2 || length > std::min<std::size_t>(text.size(), 4)) return 0;
  for (std::size_t index = 1; index < length; ++index) {
    if (std::countl_one(byte(index)) != 1) return 0;
  }
  // U+0080 to U+009F are controls too: U+009B starts an escape sequence.
  return byte(0) == 0xC2 && byte(1) < 0xA0 ? 0 : length;
}

std::string escaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    result += length > 0 ? std::string(text.substr(0, length))
                         : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text, std::size_t longest) {
  if (text.size() <= longest) return escaped(text);
  const std::size_t kept = longest / 3;
  return fmt::format("{}[{} more bytes]{}", escaped(text.substr(0, kept)), text.size() - (2 * kept),
                     escaped(text.substr(text.size() - kept)));
}

std::string printable_lines(std::string_view message) {
  std::string result;
  for (;;) {
    const std::size_t end = message.find('\n');
    result += printable(message.substr(0, end), kLongestLine);
    if (end == std::string_view::npos) return result;
    result += '\n';
    message.remove_prefix(end + 1);
  }
}

}  // namespace meshard::detail
