#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace meshard {

enum class DType : std::uint8_t { f64, f32, f16, bf16, i8, u8, i32, u32, i64, u64 };

/// Storage for the 16-bit formats. They have no arithmetic: convert with `cast`.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

[[nodiscard]] constexpr std::size_t size_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::i8:
    case DType::u8: return 1;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::f32:
    case DType::i32:
    case DType::u32: return 4;
    case DType::f64:
    case DType::i64:
    case DType::u64: break;
  }
  return 8;
}

[[nodiscard]] constexpr bool is_float(DType dtype) noexcept {
  return dtype == DType::f64 || dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

/// The enumerator's own name, such as "bf16".
[[nodiscard]] std::string_view name_of(DType dtype) noexcept;

/// The reverse of name_of. Throws for any other text.
[[nodiscard]] DType parse_dtype(std::string_view name);

/// A C++ type that has a dtype.
template <class T, class Plain = std::remove_const_t<T>>
concept Element = std::same_as<Plain, double> || std::same_as<Plain, float> ||
                  std::same_as<Plain, Float16> || std::same_as<Plain, BFloat16> ||
                  (std::integral<Plain> && !std::same_as<Plain, bool> &&
                   (sizeof(T) == 1 || sizeof(T) == 4 || sizeof(T) == 8));

template <Element T>
inline constexpr DType kDTypeOf = [] {
  if (std::floating_point<T>) return sizeof(T) == 8 ? DType::f64 : DType::f32;
  if (sizeof(T) == 2) return std::same_as<const T, const Float16> ? DType::f16 : DType::bf16;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? DType::i8 : DType::u8;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? DType::i32 : DType::u32;
  return std::is_signed_v<T> ? DType::i64 : DType::u64;
}();

}  // namespace meshard
