#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/fail.hpp"

// What ranks tell each other about themselves. All run one build, so values travel as they are.

namespace meshard::detail {

struct ByteWriter {
  template <class Value>
    requires std::has_unique_object_representations_v<Value>
  ByteWriter& put(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  ByteWriter& number(std::int64_t value) { return put(value); }

  ByteWriter& text(std::string_view value) {
    number(std::ssize(value)).bytes += value;
    return *this;
  }

  ByteWriter& numbers(const std::vector<std::int64_t>& values) {
    number(std::ssize(values));
    for (const std::int64_t value : values) number(value);
    return *this;
  }

  std::string bytes;
};

/// Reads what a ByteWriter wrote, in that order.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  template <class Value>
  void get(Value& value) {
    const std::string_view bytes = take(sizeof(value));
    std::memcpy(&value, bytes.data(), bytes.size());
  }

  std::int64_t number() {
    std::int64_t value = 0;
    get(value);
    return value;
  }

  std::string text() { return std::string(take(number())); }

  std::vector<std::int64_t> numbers() {
    std::vector<std::int64_t> values(number());
    for (std::int64_t& value : values) get(value);
    return values;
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
