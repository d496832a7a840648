#pragma once

#include <algorithm>
#include <cctype>

#include "core/fail.hpp"
#include "core/text.hpp"

// Each refuses any other text, by the flag's name.

namespace meshard::detail {

/// A size is as in "1.5M".
inline std::size_t parse_bytes(std::string_view flag, const std::string& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::optional number = parse_number<double>(std::string_view(text).substr(0, digits));
  std::string suffix = text.substr(digits);
  for (char& letter : suffix)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  double unit = 1;
  for (const std::string letter : {"", "k", "m", "g", "t"}) {
    const bool fits = suffix == letter || suffix == letter + "b" || suffix == letter + "ib";
    if (fits && number && *number * unit <= 0x1p50) return static_cast<std::size_t>(*number * unit);
    unit *= 1024;
  }
  refuse("{} is \"{}\", but must be a size such as 8, 4K, 1.5M or 2G", flag, text);
}

inline int parse_whole(std::string_view flag, const std::string& text, int least,
                       int most = 10'000'000) {
  const std::optional number = parse_number<int>(text);
  if (!number || *number < least || *number > most) {
    refuse("{} is \"{}\", but must be a whole number from {} to {}", flag, text, least, most);
  }
  return *number;
}

}  // namespace meshard::detail
