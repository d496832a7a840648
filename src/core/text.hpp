#pragma once

#include <fmt/core.h>

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace meshard::detail {

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text += fmt::format("{}{}", gap, item);
    gap = separator;
  }
  return text;
}

/// Nothing unless the whole text is one number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, value);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return value;
}

/// The pieces between separators, without the blanks around them.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Whether the text is one or more ASCII letters, digits and underscores.
bool is_identifier(std::string_view text);

/// The same on every rank and in every build, which std::hash does not promise. FNV-1a.
std::uint64_t fingerprint(std::string_view text);

/// "1 rank", "3 ranks".
std::string counted(std::size_t count, std::string_view noun);

/// "512 B", "1.5 MiB".
std::string describe_bytes(std::size_t bytes);

}  // namespace meshard::detail
