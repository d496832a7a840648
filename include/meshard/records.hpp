#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "meshard/view.hpp"

// The arguments of calls in which the ranks have different amounts of data.

namespace meshard {

/// A view for a call that takes or gives counts. These count records. A record is one element, or
/// one struct of a range of structs, or a stated number of those: `{coordinates, 3}`.
/// Use it as `Records` or `ConstRecords`.
template <class Void>
class BasicRecords {
  using Base = BasicView<Void>;

 public:
  BasicRecords() = default;

  BasicRecords(Void* data, std::size_t count, DType dtype, Device device = Device::host) noexcept
      : view_(data, count, dtype, device) {}

  template <Movable T>
    requires std::is_convertible_v<T*, Void*>
  BasicRecords(T* data, std::size_t count) noexcept
      : view_(data, count), record_size_(detail::kElementsIn<T>) {}

  template <std::convertible_to<Base> Source>
  BasicRecords(Source&& source) : view_(std::forward<Source>(source)) {
    if constexpr (detail::MovableRange<Source>) {
      record_size_ = detail::kElementsIn<std::ranges::range_value_t<Source>>;
    }
  }

  BasicRecords(Base view, std::size_t record_size) noexcept
      : view_(view), record_size_(record_size) {}

  /// A record is `width` of the range's entries.
  template <detail::MovableRange Range>
    requires std::convertible_to<Range, Base>
  BasicRecords(Range&& range, std::size_t width) noexcept
      : view_(std::forward<Range>(range)),
        record_size_(width * detail::kElementsIn<std::ranges::range_value_t<Range>>) {}

  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicRecords(BasicRecords<Other> other) noexcept
      : view_(other.view()), record_size_(other.record_size()) {}

  [[nodiscard]] Base view() const noexcept { return view_; }

  /// In elements of the view.
  [[nodiscard]] std::size_t record_size() const noexcept { return record_size_; }

 private:
  Base view_;
  std::size_t record_size_ = 1;
};

using Records = BasicRecords<void>;
using ConstRecords = BasicRecords<const void>;

/// The length of each rank's slice, in group order: a vector, an array, `{pointer, count}` or a
/// list in braces. The slices lie side by side, unless a second list says where each one starts, as
/// in `{counts, displacements}`. A call copies both.
class Counts : public std::span<const std::size_t> {
 public:
  using span::span;
  Counts(std::initializer_list<std::size_t> counts) : span(counts.begin(), counts.size()) {}

  /// The slices may lie in any order and leave gaps. Those of an output must not overlap.
  Counts(std::span<const std::size_t> counts, std::span<const std::size_t> displacements)
      : span(counts), displacements_(displacements) {}

  [[nodiscard]] std::span<const std::size_t> displacements() const { return displacements_; }

 private:
  std::span<const std::size_t> displacements_;
};

/// An output whose length the call finds out. `resizing(vector)` makes one for a vector.
class Resizable {
 public:
  /// Gives room for exactly that many records, on any device. It must not communicate.
  using Resize = std::function<View(std::size_t records)>;

  /// `present` gives its memory so far, if a call should refuse that as its input.
  explicit Resizable(Resize resize, std::size_t record_size = 1,
                     std::function<ConstView()> present = {})
      : resize_(std::move(resize)), record_size_(record_size), present_(std::move(present)) {}

  [[nodiscard]] Records resize(std::size_t records) const {
    return {resize_(records), record_size_};
  }
  [[nodiscard]] std::size_t record_size() const noexcept { return record_size_; }
  [[nodiscard]] ConstView present() const { return present_ ? present_() : ConstView(); }

 private:
  Resize resize_;
  std::size_t record_size_;
  std::function<ConstView()> present_;
};

/// A record is `width` of the vector's entries.
template <Movable T, class Allocator>
[[nodiscard]] Resizable resizing(std::vector<T, Allocator>& vector, std::size_t width = 1) {
  return Resizable(
      [&vector, width](std::size_t records) {
        vector.resize(records * width);
        return View(vector);
      },
      width * detail::kElementsIn<T>, [&vector] { return ConstView(vector); });
}

}  // namespace meshard
