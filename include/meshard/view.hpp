#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <type_traits>

#include "meshard/device.hpp"
#include "meshard/dtype.hpp"

namespace meshard {

namespace detail {

[[noreturn]] void refuse_elements(DType held, Device place, DType asked);
[[noreturn]] void refuse_slice(std::size_t held, std::size_t offset, std::size_t count);

inline void check_elements(DType held, Device place, DType asked, Device asked_place) {
  if (held != asked || place != asked_place) refuse_elements(held, place, asked);
}

// Only ranges that outlive the expression qualify, because enqueued work reads them later.
template <class Range>
concept ElementRange =
    std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::ranges::borrowed_range<Range> && Element<std::ranges::range_value_t<Range>>;

}  // namespace detail

/// Contiguous elements that someone else owns. Use it as `View` or `ConstView`.
/// A std::vector, std::array, std::span or Buffer converts to either.
template <class Void>
class BasicView {
  template <class T>
  using Qualified = std::conditional_t<std::is_const_v<Void>, const T, T>;

 public:
  BasicView() = default;

  /// `count` is in elements. `data` needs no alignment on the host, and its dtype's on a GPU.
  BasicView(Void* data, std::size_t count, DType dtype, Device device = Device::host) noexcept
      : data_(data), count_(count), dtype_(dtype), device_(device) {}

  template <Element T>
    requires std::is_convertible_v<T*, Void*>
  BasicView(T* data, std::size_t count) noexcept : BasicView(data, count, kDTypeOf<T>) {}

  template <detail::ElementRange Range>
    requires std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Void*>
  BasicView(Range&& range) noexcept
      : BasicView(std::ranges::data(range), std::ranges::size(range)) {}

  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicView(BasicView<Other> other) noexcept
      : BasicView(other.data(), other.count(), other.dtype(), other.device()) {}

  [[nodiscard]] Void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t count() const noexcept { return count_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return count_ * size_of(dtype_); }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] Device device() const noexcept { return device_; }

  /// The elements as T. Throws if T is not the view's dtype, or if they lie on a GPU.
  template <Element T>
  [[nodiscard]] std::span<Qualified<T>> as() const {
    detail::check_elements(dtype_, device_, kDTypeOf<T>, Device::host);
    return {static_cast<Qualified<T>*>(data_), count_};
  }

  /// `count` elements from `offset` on. Throws if they pass the end.
  [[nodiscard]] BasicView slice(std::size_t offset, std::size_t count) const {
    if (offset > count_ || count > count_ - offset) detail::refuse_slice(count_, offset, count);
    Void* first = static_cast<Qualified<std::byte>*>(data_) + (offset * size_of(dtype_));
    return {first, count, dtype_, device_};
  }

 private:
  Void* data_ = nullptr;
  std::size_t count_ = 0;
  DType dtype_ = DType::f32;
  Device device_ = Device::host;
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace meshard
