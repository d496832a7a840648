#include "meshard/shape.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard {

std::int64_t element_count(const Shape& shape) {
  // An empty dimension does not excuse the others, because strides are made from them.
  std::int64_t extent = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) detail::refuse("the shape [{}] has a negative size", detail::join(shape));
    if (size > static_cast<std::int64_t>(detail::kMaxCount) / extent) {
      detail::refuse("the shape [{}] has too many elements to count", detail::join(shape));
    }
    extent *= std::max<std::int64_t>(size, 1);
    empty = empty || size == 0;
  }
  return empty ? 0 : extent;
}

}  // namespace meshard
