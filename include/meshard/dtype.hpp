#pragma once

#include <array>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <ranges>
#include <string_view>
#include <type_traits>

#include "meshard/version.h"

namespace meshard {

/// c64 and c128 are complex numbers of two f32 or f64, which can be summed and averaged.
/// The 8-bit floats can only be moved, and converted by `cast`. The dtypes after them are for a
/// group's calls alone: no tensor or checkpoint has one.
enum class DType : std::uint8_t {
  f64,
  f32,
  f16,
  bf16,
  i8,
  u8,
  i32,
  u32,
  i64,
  u64,
  c64,
  c128,
  i16,
  u16,
  boolean,
  f8_e4m3,
  f8_e5m2,
  // Those of Located<T>.
  located_f64,
  located_f32,
  located_i64,
  located_i32,
  bytes,  ///< The bytes of a struct, which only a CustomOp can reduce.
};

/// A value and where it was found. Op::min and Op::max keep the index of the value that they
/// choose, and among equal values the lowest index.
template <class T>
struct Located {
  T value;
  std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t> index;

  friend bool operator==(const Located&, const Located&) = default;
};

/// Storage for the narrow formats. They have no arithmetic: convert them with `cast`.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

namespace detail {

inline constexpr std::array<std::uint8_t, 22> kSizes = {8,  4, 2, 2, 1, 1, 4,  4, 8,  8, 8,
                                                        16, 2, 2, 1, 1, 1, 16, 8, 16, 8, 1};

template <class T, class... Types>
concept OneOf = (std::same_as<std::remove_const_t<T>, Types> || ...);

}  // namespace detail

[[nodiscard]] constexpr std::size_t size_of(DType dtype) noexcept {
  const auto index = static_cast<std::size_t>(dtype);
  return index < detail::kSizes.size() ? detail::kSizes[index] : 1;
}

/// f64, f32, f16 and bf16: the real dtypes that are cast into each other.
[[nodiscard]] constexpr bool is_castable_float(DType dtype) noexcept {
  return dtype <= DType::bf16;
}

[[nodiscard]] constexpr bool is_complex(DType dtype) noexcept {
  return dtype == DType::c64 || dtype == DType::c128;
}

/// The enumerator's own name, such as "bf16", but "bool" for DType::boolean.
[[nodiscard]] MESHARD_API std::string_view name_of(DType dtype) noexcept;

/// The reverse of name_of. Throws for any other text.
[[nodiscard]] MESHARD_API DType parse_dtype(std::string_view name);

/// A C++ type that has a dtype.
template <class T>
concept Element = detail::OneOf<T, double, float, Float16, BFloat16, Float8E4M3, Float8E5M2,
                                std::complex<float>, std::complex<double>, Located<double>,
                                Located<float>, Located<std::int64_t>, Located<std::int32_t>> ||
                  (std::integral<T> && sizeof(T) <= 8);

template <class Void>
class BasicView;
template <class Void>
class BasicRecords;

namespace detail {

// A list of these is a list of buffers. To move its bytes would move addresses, and no data.
template <class T>
inline constexpr bool kRefersElsewhere = std::ranges::view<T>;
template <class Void>
inline constexpr bool kRefersElsewhere<BasicView<Void>> = true;
template <class Void>
inline constexpr bool kRefersElsewhere<BasicRecords<Void>> = true;
template <class T>
inline constexpr bool kRefersElsewhere<std::reference_wrapper<T>> = true;

}  // namespace detail

/// A type that a call can move: one that has a dtype, or a trivially copyable struct or enum, which
/// travels as its bytes. Views and spans are not.
template <class T>
concept Movable = Element<T> || (std::is_trivially_copyable_v<T> &&
                                 (std::is_class_v<T> || std::is_union_v<T> || std::is_enum_v<T>) &&
                                 !detail::kRefersElsewhere<std::remove_const_t<T>>);

template <Element T>
inline constexpr DType kDTypeOf = [] {
  using detail::OneOf;
  if (OneOf<T, Located<double>>) return DType::located_f64;
  if (OneOf<T, Located<float>>) return DType::located_f32;
  if (OneOf<T, Located<std::int64_t>>) return DType::located_i64;
  if (OneOf<T, Located<std::int32_t>>) return DType::located_i32;
  if (std::floating_point<T>) return sizeof(T) == 8 ? DType::f64 : DType::f32;
  if (OneOf<T, Float16>) return DType::f16;
  if (OneOf<T, BFloat16>) return DType::bf16;
  if (OneOf<T, Float8E4M3>) return DType::f8_e4m3;
  if (OneOf<T, Float8E5M2>) return DType::f8_e5m2;
  if (OneOf<T, bool>) return DType::boolean;
  if (!std::integral<T>) return sizeof(T) == 8 ? DType::c64 : DType::c128;
  constexpr std::array kSigned = {DType::i8, DType::i16, DType::i32, DType::i64};
  constexpr std::array kUnsigned = {DType::u8, DType::u16, DType::u32, DType::u64};
  return (std::is_signed_v<T> ? kSigned : kUnsigned)[sizeof(T) >= 8 ? 3 : sizeof(T) / 2];
}();

}  // namespace meshard
