#pragma once

#include <cstring>

#include "support/reference.hpp"

// Small whole numbers as elements of any dtype.

namespace meshard::test {

inline DType real_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::c64 ? DType::f32 : DType::f64;
}

/// A complex number has two equal parts.
inline void encode(double value, DType dtype, std::uint8_t* place) {
  const DType real = real_of(dtype);
  const auto whole = static_cast<std::int64_t>(value);
  for (std::size_t byte = 0; byte < size_of(dtype); byte += size_of(real)) {
    if (is_castable_float(real)) write({&value, 1}, {place + byte, 1, real});
    if (!is_castable_float(real)) std::memcpy(place + byte, &whole, size_of(real));
  }
}

inline double decode(const std::uint8_t* place, DType dtype) {
  const DType real = real_of(dtype);
  if (!is_castable_float(real)) {
    std::int64_t whole = 0;
    std::memcpy(&whole, place, size_of(real));
    return static_cast<double>(whole);
  }
  const std::vector<double> parts = read({place, is_complex(dtype) ? 2U : 1U, real});
  return parts.front() == parts.back() ? parts[0] : kInfinity;
}

}  // namespace meshard::test
