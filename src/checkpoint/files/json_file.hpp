#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "checkpoint/files/file.hpp"
#include "core/fail.hpp"

// What the readers of headers, indexes and manifests share. None of them trusts its input.

namespace meshard::detail {

using Json = nlohmann::json;

template <class... Args>
[[noreturn]] void reject(const File& file, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(ErrorCode::bad_file,
              printable(file.name()) + " " + format_printable(text, std::forward<Args>(args)...));
}

/// Names the files that people get in place of weights.
void reject_impostors(const File& file);

/// Above what the largest header that meshard writes has. Parsed, a value takes about 100 bytes.
inline constexpr std::size_t kMostJsonValues = 5'000'000;

/// The text comes from the file. Refuses a key that an object has twice.
Json parse_object(const File& file, std::string_view text,
                  std::size_t most_values = kMostJsonValues);

/// Nothing unless the key holds a list of whole numbers from 0 to 2^63 - 1.
std::optional<std::vector<std::int64_t>> sizes_in(const Json& entry, const char* key);

bool stays_in_folder(const std::filesystem::path& name);

}  // namespace meshard::detail
