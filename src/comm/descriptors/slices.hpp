#pragma once

#include <algorithm>
#include <cstddef>

#include "core/views.hpp"

namespace meshard::detail {

/// A buffer cut into one slice for each member of a group, in member order. A slice may be empty.
class Slices {
 public:
  /// Slices of `length` elements. If `total` runs out, the last ones are short or empty: 10
  /// elements in slices of 4 give 4, 4, 2, 0, ...
  static Slices even(std::size_t length, std::size_t total) {
    return {nullptr, length, total, kEveryone};
  }

  /// The whole buffer is the slice of `member`, and all other slices are empty.
  static Slices only(int member, std::size_t total) { return {nullptr, total, total, member}; }

  /// `starts` holds where each of `size` slices begins, and where the last one ends, if they lie
  /// side by side. With `is_displaced`, the next `size` numbers are where they really begin.
  static Slices listed(const std::size_t* starts, int size, bool is_displaced = false) {
    std::size_t longest = 0;
    for (int member = 0; member < size; ++member) {
      longest = std::max(longest, starts[member + 1] - starts[member]);
    }
    Slices slices(starts, longest, starts[size], kEveryone);
    if (is_displaced) slices.places_ = starts + size + 1;
    return slices;
  }

  [[nodiscard]] std::size_t start(int member) const {
    return places_ != nullptr ? places_[member] : before(member);
  }

  /// The elements of the slices of all lower members.
  [[nodiscard]] std::size_t before(int member) const {
    if (starts_ != nullptr) return starts_[member];
    if (has_one_owner()) return member > owner_ ? total_ : 0;
    return std::min(member * longest_, total_);
  }

  [[nodiscard]] bool is_displaced() const { return places_ != nullptr; }
  [[nodiscard]] std::size_t count(int member) const { return before(member + 1) - before(member); }
  [[nodiscard]] std::size_t longest() const { return longest_; }
  [[nodiscard]] std::size_t total() const { return total_; }
  [[nodiscard]] bool has_one_owner() const { return owner_ != kEveryone; }
  [[nodiscard]] int owner() const { return owner_; }

  /// The number of elements in the piece of a slice that starts at `offset` in the slice and has at
  /// most `length` elements.
  [[nodiscard]] std::size_t count(int member, std::size_t offset, std::size_t length) const {
    const std::size_t all = count(member);
    return std::min(length, all - std::min(all, offset));
  }

  /// A view of that piece of `whole`. It is empty if `whole` is empty.
  template <class AnyView>
  [[nodiscard]] AnyView of(AnyView whole, int member, std::size_t offset,
                           std::size_t length) const {
    return clamp(whole, start(member) + offset, count(member, offset, length));
  }

  template <class AnyView>
  [[nodiscard]] AnyView of(AnyView whole, int member) const {
    return clamp(whole, start(member), count(member));
  }

 private:
  static constexpr int kEveryone = -1;

  Slices(const std::size_t* starts, std::size_t longest, std::size_t total, int owner)
      : starts_(starts), longest_(longest), total_(total), owner_(owner) {}

  const std::size_t* starts_;
  const std::size_t* places_ = nullptr;
  std::size_t longest_;
  std::size_t total_;
  int owner_;
};

}  // namespace meshard::detail
