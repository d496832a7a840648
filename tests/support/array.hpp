#pragma once

#include <vector>

#include "meshard/meshard.hpp"

namespace meshard::test {

/// Values on the context's device. Making one on a GPU waits for all pending work.
template <Element T>
class Array {
 public:
  Array(const Context& context, const std::vector<T>& values)
      : buffer_(context.allocate(values.size(), kDTypeOf<T>)) {
    cast(values, buffer_);
  }

  Array(const Context& context, std::size_t count, T value = {})
      : Array(context, std::vector<T>(count, value)) {}

  [[nodiscard]] std::vector<T> get() const {
    std::vector<T> values(buffer_.view().count());
    cast(buffer_, values);
    return values;
  }

  [[nodiscard]] View slice(std::size_t offset, std::size_t count) const {
    return buffer_.view().slice(offset, count);
  }

  operator View() const { return buffer_; }
  operator ConstView() const { return buffer_; }

 private:
  Buffer buffer_;
};

}  // namespace meshard::test
