#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <type_traits>

#include "meshard/device.hpp"
#include "meshard/dtype.hpp"

namespace meshard {

namespace detail {

[[noreturn]] MESHARD_API void refuse_elements(DType held, Device place, DType asked);
[[noreturn]] MESHARD_API void refuse_slice(std::size_t held, std::size_t offset, std::size_t count);

inline void check_elements(DType held, Device place, DType asked, Device asked_place) {
  if (held != asked || place != asked_place) refuse_elements(held, place, asked);
}

// Only ranges that outlive the expression qualify, because enqueued work reads them later.
template <class Range>
concept MovableRange =
    std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::ranges::borrowed_range<Range> && Movable<std::ranges::range_value_t<Range>>;

// A Movable is so many elements of this dtype.
template <class T>
inline constexpr std::size_t kElementsIn = Element<T> ? 1 : sizeof(T);
template <class T>
inline constexpr DType kMovedAs = DType::bytes;
template <Element T>
inline constexpr DType kMovedAs<T> = kDTypeOf<T>;

}  // namespace detail

/// Contiguous elements that someone else owns. Use it as `View` or `ConstView`.
/// A std::vector, std::array, std::span or Buffer converts to either. The elements of a view of
/// structs are their bytes.
template <class Void>
class BasicView {
  template <class T>
  using Qualified = std::conditional_t<std::is_const_v<Void>, const T, T>;

 public:
  BasicView() = default;

  /// `count` is in elements. `data` needs no alignment on the host, and its dtype's on a GPU.
  BasicView(Void* data, std::size_t count, DType dtype, Device device = Device::host) noexcept
      : data_(data), facts_(pack(count, dtype, device)) {}

  template <Movable T>
    requires std::is_convertible_v<T*, Void*>
  BasicView(T* data, std::size_t count) noexcept
      : BasicView(data, count * detail::kElementsIn<T>, detail::kMovedAs<T>) {}

  template <detail::MovableRange Range>
    requires std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Void*>
  BasicView(Range&& range) noexcept
      : BasicView(std::ranges::data(range), std::ranges::size(range)) {}

  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicView(BasicView<Other> other) noexcept : data_(other.data_), facts_(other.facts_) {}

  [[nodiscard]] Void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t count() const noexcept { return static_cast<std::size_t>(facts_ >> 8); }
  [[nodiscard]] std::size_t bytes() const noexcept { return count() * size_of(dtype()); }
  [[nodiscard]] DType dtype() const noexcept { return static_cast<DType>(facts_ & 31); }
  /// False for a view that was made from nothing. Its `dtype` says f32.
  [[nodiscard]] bool has_dtype() const noexcept { return (facts_ & kWithoutDType) == 0; }
  [[nodiscard]] Device device() const noexcept { return static_cast<Device>((facts_ >> 6) & 3); }

  /// The elements as T. Throws if T is not the view's dtype, or if they lie on a GPU.
  template <Movable T>
  [[nodiscard]] std::span<Qualified<T>> as() const {
    detail::check_elements(dtype(), device(), detail::kMovedAs<T>, Device::host);
    return {static_cast<Qualified<T>*>(data_), count() / detail::kElementsIn<T>};
  }

  /// `length` elements from `offset` on. Throws if they pass the end.
  [[nodiscard]] BasicView slice(std::size_t offset, std::size_t length) const {
    if (offset > count() || length > count() - offset)
      detail::refuse_slice(count(), offset, length);
    BasicView part;
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): an empty view's only offset is 0.
    part.data_ = static_cast<Qualified<std::byte>*>(data_) + (offset * size_of(dtype()));
    part.facts_ = static_cast<std::int64_t>(length << 8) | (facts_ & 255);
    return part;
  }

 private:
  template <class Other>
  friend class BasicView;

  // A view of two words is passed in registers, which takes a fifth off a short collective.
  // What does not fit, and so cannot be right, stays a value that every call refuses.
  static constexpr std::int64_t pack(std::size_t count, DType dtype, Device device) noexcept {
    const auto shifted = static_cast<std::int64_t>(count << 8);
    const std::int64_t high = static_cast<std::size_t>(shifted >> 8) == count ? shifted : -256;
    return high | (std::min(static_cast<int>(device), 3) << 6) |
           std::min(static_cast<int>(dtype), 31);
  }

  static constexpr std::int64_t kWithoutDType = 32;

  Void* data_ = nullptr;
  std::int64_t facts_ = pack(0, DType::f32, Device::host) | kWithoutDType;
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace meshard
