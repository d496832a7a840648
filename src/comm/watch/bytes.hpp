#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/fail.hpp"

// The messages of ranks that look for a fault. All ranks run one build, so values travel as they
// are.

namespace meshard::detail {

class ByteWriter {
 public:
  template <class Value>
    requires std::has_unique_object_representations_v<Value>
  void put(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  void put_text(std::string_view text) {
    put(text.size());
    bytes += text;
  }

  std::string bytes;
};

class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  template <class Value>
  void get(Value& value) {
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
  }

  void get_text(std::string& text) {
    std::size_t size = 0;
    get(size);
    text = take(size);
  }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) fail(ErrorCode::mpi, "a message with meshard's tag is not meshard's");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace meshard::detail
