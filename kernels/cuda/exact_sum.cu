// Exact sums and extremes on a GPU.

#include <cmath>

#include "kernels/cuda/box.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"

namespace meshard::kernels::cuda {
namespace {

// Few enough that the threads' last atomic operations are a small part of the work.
constexpr unsigned kBlocksForSums = 528;
constexpr std::size_t kElementsForAThread = 16;

/// An array of any real dtype. All threads take the same branch on it.
struct Numbers {
  /// Calls body(value) with an f64, or with the integer itself.
  template <class Body>
  [[nodiscard]] __device__ auto visit(std::uint64_t index, const Body& body) const {
    const auto at = [&]<class T>(T) { return load(static_cast<const T*>(data) + index); };
    switch (dtype) {
      case DType::f64: return body(at(double{}));
      case DType::f32: return body(widen<double>(at(float{})));
      case DType::f16: return body(widen<double>(at(Float16{})));
      case DType::bf16: return body(widen<double>(at(BFloat16{})));
      case DType::i8: return body(at(std::int8_t{}));
      case DType::i16: return body(at(std::int16_t{}));
      case DType::i32: return body(at(std::int32_t{}));
      case DType::i64: return body(at(std::int64_t{}));
      case DType::u16: return body(at(std::uint16_t{}));
      case DType::u32: return body(at(std::uint32_t{}));
      case DType::u64: return body(at(std::uint64_t{}));
      default: return body(at(std::uint8_t{}));
    }
  }

  [[nodiscard]] __device__ double rounded(std::uint64_t index) const {
    return visit(index, [](auto value) { return static_cast<double>(value); });
  }
  [[nodiscard]] __device__ ExactNumber exact(std::uint64_t index) const {
    return visit(index, [](auto value) { return ExactNumber::of(value); });
  }

  const void* data;
  DType dtype;
};

/// A thread keeps its sum as a few f64 that add up to it exactly. Only what does not fit there, and
/// those f64 at the end, go to the fixed-point sum, of which there are many copies.
struct AddProducts {
  static constexpr std::size_t kParts = 4;

  Numbers x;
  Numbers y;  ///< Null for ones.
  Box box;
  std::int64_t* words;
  unsigned copies;
  bool is_negated;

  __device__ void add_exactly(Thread thread, ExactNumber first, ExactNumber second) const {
    std::int64_t* const own = words + ((thread.index / kWarpThreads % copies) * kSumWords);
    add_product(first, second, is_negated,
                [&](int word, std::int64_t amount) { add_to(own + word, amount); });
  }

  __device__ void add_to_parts(Thread thread, Pack<double, kParts>& parts, double value) const {
    MESHARD_UNROLL
    for (double& part : parts.at) {
      const double sum = part + value;
      const double taken = sum - part;
      value = (part - (sum - taken)) + (value - taken);
      part = sum;
    }
    if (value != 0) add_exactly(thread, ExactNumber::of(value), {});
  }

  __device__ void operator()(Thread thread) const {
    const bool are_long_integers = x.dtype == DType::i64 || x.dtype == DType::u64;
    Pack<double, kParts> parts{};
    for (std::uint64_t index = thread.index; index < box.end; index += thread.count) {
      const BoxCopy::Offsets place = box.locate<1>({{index}}).at[0];
      const double first = x.rounded(place.input);
      const double second = y.data != nullptr ? y.rounded(place.output) : 1;
      const double product = first * second;
      // Within these bounds the product's error is an f64, and no sum of them overflows.
      const bool fits =
          fabs(product) < 0x1p960 && (fabs(product) > 0x1p-960 || first == 0 || second == 0);
      if (!fits || (are_long_integers && (fabs(first) >= 0x1p53 || fabs(second) >= 0x1p53))) {
        add_exactly(thread, x.exact(place.input),
                    y.data != nullptr ? y.exact(place.output) : ExactNumber());
        continue;
      }
      add_to_parts(thread, parts, product);
      if (const double error = fma(first, second, -product); error != 0)
        add_to_parts(thread, parts, error);
    }
    for (const double part : parts.at) add_exactly(thread, ExactNumber::of(part), {});
  }
};

/// The first launch finds the best key, and the second its first place.
struct FindExtreme {
  Numbers values;
  Box box;
  std::uint64_t* found;
  Extreme extreme;
  bool has_key;

  __device__ void operator()(Thread thread) const {
    const std::uint64_t wanted = has_key ? load(found) : 0;
    std::uint64_t best = 0;
    for (std::uint64_t index = thread.index; index < box.end; index += thread.count) {
      const std::uint64_t key = values.visit(box.locate<1>({{index}}).at[0].input,
                                             [&](auto value) { return key_of(value, extreme); });
      if (has_key && key == wanted) {
        best = ~index;
        break;
      }
      if (!has_key && key > best) best = key;
    }
    if (best != 0) raise_to(found + (has_key ? 1 : 0), best);
  }
};

}  // namespace

void add_products(cudaStream_t stream, const Products& terms, View words) {
  launch(stream, "add_products", grid_for(terms.box.count, kElementsForAThread, kBlocksForSums),
         AddProducts{{terms.x.data(), terms.x.dtype()},
                     {terms.y.count() > 0 ? terms.y.data() : nullptr, terms.y.dtype()},
                     Box::of(terms.box, false),
                     static_cast<std::int64_t*>(words.data()),
                     static_cast<unsigned>(words.count() / kSumWords),
                     terms.is_negated},
         {reads(terms.x), reads(terms.y), writes(words)});
}

void find_extreme(cudaStream_t stream, ConstView values, const BoxCopy& box, Extreme extreme,
                  View found) {
  for (const bool has_key : {false, true}) {
    launch(stream, "find_extreme", grid_for(box.count, kElementsForAThread, kBlocksForSums),
           FindExtreme{{values.data(), values.dtype()},
                       Box::of(box, false),
                       static_cast<std::uint64_t*>(found.data()),
                       extreme,
                       has_key},
           {reads(values), writes(found)});
  }
}

}  // namespace meshard::kernels::cuda
