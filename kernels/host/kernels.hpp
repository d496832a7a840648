#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/box_copy.hpp"
#include "kernels/exact_terms.hpp"
#include "kernels/float8.hpp"
#include "kernels/identity.hpp"
#include "kernels/random.hpp"
#include "kernels/update.hpp"
#include "meshard/reduction.hpp"
#include "meshard/view.hpp"

// The host's kernels. They run at once, on the widest SIMD target that the CPU has, and every
// target gives the same bits (NaN payloads aside). Pointers need no alignment.

namespace meshard::kernels::host {

enum class Stores : bool {
  cached,
  /// Past the cache, which spares the memory a read of each line before it is written.
  streaming,
};

/// For a job that writes this much in all: more than is likely to stay in the cache.
constexpr Stores stores_for(std::size_t bytes) {
  return bytes >= std::size_t{8} << 20 ? Stores::streaming : Stores::cached;
}

/// Whether memcpy is a poor choice. On AMD's Zen 3, the instruction that glibc uses beyond 2 KiB is
/// 20 times slower if the target lies a few bytes further into its page than the source, as with
/// two blocks in a row from malloc.
inline bool slows_memcpy(const void* from, const void* to, std::size_t bytes) {
  const std::uintptr_t ahead =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
  return bytes > 2048 && ahead > 0 && ahead < 64;
}

/// An element of an array that may be misaligned.
template <class T>
T element_at(const void* array, std::size_t index) {
  T value{};
  std::memcpy(&value, static_cast<const std::byte*>(array) + (index * sizeof(T)), sizeof(T));
  return value;
}

/// What cast does where memcpy will not do.
void cast_in_lanes(ConstView input, View output, Stores stores);

/// Rounds once, to nearest even. The views have one count, and are identical or apart.
[[gnu::always_inline]] inline void cast(ConstView input, View output,
                                        Stores stores = Stores::cached) {
  if (input.count() == 0 || input.data() == output.data()) return;
  if (input.dtype() == output.dtype() && stores == Stores::cached &&
      !slows_memcpy(input.data(), output.data(), input.bytes())) {
    std::memcpy(output.data(), input.data(), input.bytes());
  } else {
    cast_in_lanes(input, output, stores);
  }
}

/// What cast does if one of two different dtypes is an 8-bit float.
void cast_float8(ConstView input, View output);

/// The values are f32, bf16 or f16, and as many as the codes.
void quantize(ConstView values, const Quantized& output, Stores stores = Stores::cached);
void dequantize(const Quantized& input, View values);

/// Casts the box from one view into the other, or zeroes it if the input is empty.
void copy_box(ConstView input, View output, const BoxCopy& copy, Stores stores = Stores::cached);

/// Adds the box of the input to that of the output, which has the same dtype.
void add_box(ConstView input, View output, const BoxCopy& copy);

/// Adds to the words of an exact sum.
void add_products(const Products& terms, std::span<std::int64_t, kSumWords> words);

/// Searches the box's input, which is of any real dtype.
void find_extreme(ConstView values, const BoxCopy& box, Extreme extreme,
                  std::span<std::uint64_t, kExtremeWords> found);

/// The box's input offsets are the indices of its numbers. The output is of a float dtype.
void fill_random(View output, const BoxCopy& box, const RandomFill& fill);

struct Reduction {
  /// At least one. Each has the output's count; one may be the output itself.
  std::span<const void* const> inputs;
  DType input_dtype = DType::f32;
  View output;
  double divisor = 1;
  double factor = 1;  ///< Multiplies a sum of floats that has no divisor.
  bool accumulate = false;
  Op op = Op::sum;  ///< An average is a sum with a divisor.
  Stores stores = Stores::cached;
};

/// output = (inputs[0] + inputs[1] + ...) / divisor, plus the old output if it accumulates:
/// in that order, in one pass, and rounded to the output's dtype once.
/// Integers wrap, and their division truncates. Other ops do not divide, and accumulate by
/// their own operation. min and max pass NaN on, and put -0 below +0.
void reduce(const Reduction& reduction);

/// Replaces each of the view's equal rows by the reduction of the rows up to it. The dtype is one
/// that reductions add in.
void scan_rows(View all, std::size_t rows, Op op);

void fill(View output, const Pattern& pattern);

/// Summed in f64. Any float dtype.
double sum_of_squares(ConstView input);

// These take f32, bf16 or f16.

/// NaN if any value is.
double largest_magnitude(ConstView input);

/// Whether none of these floats or complex numbers is NaN or infinite. They need no alignment.
bool are_finite(std::span<const std::byte> elements, DType dtype);
void scale(View values, float factor);
void adamw(const UpdateTensors& tensors, const AdamWStep& step);
void sgd(const UpdateTensors& tensors, const SgdStep& step);

/// The name of the SIMD target in use.
const char* simd_target();

}  // namespace meshard::kernels::host
