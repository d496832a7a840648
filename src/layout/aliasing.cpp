#include "layout/aliasing.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

/// Looks for multiples of some steps, each from 0 to a bound, whose sum lies in a range.
class SumSearch {
 public:
  void add_step(std::int64_t bytes, std::int64_t most) {
    if (most == 0) return;
    const auto same = std::ranges::find(steps(), bytes, &Step::bytes);
    if (same != steps().end()) {
      same->most += most;
    } else {
      all_.at(count_++) = {bytes, most};
    }
  }

  std::optional<bool> reaches(std::int64_t low, std::int64_t high) {
    std::ranges::sort(steps(), std::greater(), &Step::bytes);
    for (std::size_t index = count_; index-- > 0;)
      all_[index].reach = all_[index + 1].reach + (all_[index].bytes * all_[index].most);
    const bool is_found = search(0, low, high);
    return budget_ > 0 ? std::optional(is_found) : std::nullopt;
  }

 private:
  struct Step {
    std::int64_t bytes = 0;
    std::int64_t most = 0;
    std::int64_t reach = 0;  ///< The largest sum of this step and the shorter ones.
  };

  std::span<Step> steps() { return std::span(all_).first(count_); }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as there are steps.
  bool search(std::size_t index, std::int64_t low, std::int64_t high) {
    const Step& step = all_[index];
    if (high < 0 || low > step.reach) return false;
    if (low <= 0) return true;
    // The longer steps add up to a multiple of their common divisor, and the shorter ones must
    // bridge the rest. That tells the even rows of an array from odd ones without visiting them.
    std::int64_t divisor = 0;
    for (std::size_t last = index; last < count_ && divisor != 1; ++last) {
      divisor = std::gcd(divisor, all_[last].bytes);
      if ((high / divisor * divisor) + all_[last + 1].reach < low) return false;
    }
    const std::int64_t beyond = low - all_[index + 1].reach;
    const std::int64_t first = beyond > 0 ? (beyond + step.bytes - 1) / step.bytes : 0;
    for (std::int64_t times = first;
         times <= std::min(step.most, high / step.bytes) && --budget_ > 0; ++times) {
      if (search(index + 1, low - (times * step.bytes), high - (times * step.bytes))) return true;
    }
    return false;
  }

  std::array<Step, (2 * kMostDimensions) + 1> all_{};
  std::size_t count_ = 0;
  std::int64_t budget_ = 1 << 20;
};

}  // namespace

// Counted forwards from the start of the first array, and backwards from the last element of the
// second, the two meet where their steps add up to the distance between those places.
std::optional<bool> share_bytes(const StridedArray& first, const StridedArray& second) {
  SumSearch search;
  const auto address_of = [](const StridedArray& array) {
    return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(array.memory.data()));
  };
  const auto element_of = [](const StridedArray& array) {
    return static_cast<std::int64_t>(size_of(array.memory.dtype()));
  };
  std::int64_t distance = address_of(second) - address_of(first);
  for (const StridedArray* array : {&first, &second}) {
    for (std::size_t dim = 0; dim < array->shape.size(); ++dim) {
      if (array->shape[dim] == 1) continue;
      const std::int64_t bytes = array->strides[dim] * element_of(*array);
      search.add_step(bytes, array->shape[dim] - 1);
      if (array == &second) distance += bytes * (array->shape[dim] - 1);
    }
  }
  return search.reaches(distance - element_of(first) + 1, distance + element_of(second) - 1);
}

}  // namespace meshard::detail
