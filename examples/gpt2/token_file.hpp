#pragma once

#include <cstdint>
#include <istream>
#include <string>

namespace gpt2 {

/// Where the ids lie in a file of tokens. They are little-endian.
struct TokenLayout {
  std::int64_t begin = 0;
  std::int64_t count = 0;
  int bytes = 1;  ///< Of each.
};

/// Of raw uint16, of llm.c's format, or of a NumPy .npy file. Refuses what is none of those.
TokenLayout find_token_layout(std::istream& file, std::int64_t file_bytes, const std::string& name);

}  // namespace gpt2
