// Exact sums and extremes on the host.
//
// Adding each product to the fixed-point sum would take some 20 cycles. Instead a block of products
// is held as pairs of f64, the rounded product and its error. Adding 1.5 * 2^k to such a value
// leaves its bits down to 2^(k - 52) in the sum's mantissa, where they can be added up as integers.
// What is left over is exact, and goes through the same with a lower k until nothing remains.

#include "kernels/exact_sum.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/exact_sum.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

class BlockSum {
 public:
  static constexpr std::size_t kBlock = 512;

  BlockSum(ExactSum::Words words, bool is_negated) : words_(words), is_negated_(is_negated) {}

  /// `y` may be null.
  void add_row(const double* x, const double* y, std::size_t count) {
    for (std::size_t done = 0; done < count;) {
      const std::size_t length = std::min(count - done, kBlock - held_);
      const bool is_held = y != nullptr ? hold<true>(x + done, y + done, length)
                                        : hold<false>(x + done, nullptr, length);
      for (std::size_t index = done; !is_held && index < done + length; ++index)
        add(number_at(x + index), y != nullptr ? number_at(y + index) : ExactNumber());
      done += length;
      if (held_ + hn::Lanes(kLanes) > kBlock) flush();
    }
  }

  void add(ExactNumber x, ExactNumber y) {
    add_product(x, y, is_negated_, [&](int word, std::int64_t amount) { words_[word] += amount; });
    if (++additions_ % (1 << 30) == 0) ExactSum::carry(words_);
  }

  void flush() {
    drain(products_.data(), std::exchange(largest_product_, 0));
    drain(errors_.data(), std::exchange(largest_error_, 0));
    held_ = 0;
  }

 private:
  static constexpr hn::CappedTag<double, 8> kLanes{};
  using Vector = hn::Vec<hn::CappedTag<double, 8>>;

  static ExactNumber number_at(const double* place) {
    double value = 0;
    std::memcpy(&value, place, sizeof(value));
    return ExactNumber::of(value);
  }

  /// Appends whole vectors. It holds nothing, and returns false, unless each product and its error
  /// are finite f64 that `drain` can take.
  template <bool kMultiplies>
  HWY_INLINE bool hold(const double* x, const double* y, std::size_t count) {
    // Without a fused multiply-add, a product's error is not known.
    if (kMultiplies && HWY_NATIVE_FMA == 0) return false;
    constexpr std::size_t kAhead = 2 * kBlock * sizeof(double);
    const std::size_t lanes = hn::Lanes(kLanes);
    const Vector zero = hn::Zero(kLanes);
    Vector largest_product = zero;
    Vector largest_error = zero;  // NOLINT(misc-const-correctness): only products change it.
    auto is_usable = hn::Eq(zero, zero);
    const auto take = [&](auto part) HWY_ATTR {
      fetch(reinterpret_cast<std::uintptr_t>(x + part.index) + kAhead);
      const Vector first = part.template load<double>(kLanes, x);
      Vector product = first;  // NOLINT(misc-const-correctness): as above.
      if constexpr (kMultiplies) {
        fetch(reinterpret_cast<std::uintptr_t>(y + part.index) + kAhead);
        const Vector second = part.template load<double>(kLanes, y);
        product = hn::Mul(first, second);
        const Vector error = hn::MulSub(first, second, product);
        hn::StoreU(error, kLanes, &errors_[held_ + part.index]);
        largest_error = hn::Max(largest_error, hn::Abs(error));
        const auto is_zero = hn::Eq(hn::Min(hn::Abs(first), hn::Abs(second)), zero);
        is_usable = hn::And(is_usable,
                            hn::Or(is_zero, hn::Gt(hn::Abs(product), hn::Set(kLanes, 0x1p-960))));
      }
      hn::StoreU(product, kLanes, &products_[held_ + part.index]);
      largest_product = hn::Max(largest_product, hn::Abs(product));
      is_usable = hn::And(is_usable, hn::Lt(hn::Abs(product), hn::Set(kLanes, 0x1p1020)));
    };
    std::size_t index = 0;
    for (; index + lanes <= count; index += lanes) take(Whole{index});
    if (index < count) take(Tail{.index = index, .count = count - index});
    if (!hn::AllTrue(kLanes, is_usable)) return false;
    largest_product_ =
        std::max(largest_product_, hn::GetLane(hn::MaxOfLanes(kLanes, largest_product)));
    largest_error_ = std::max(largest_error_, hn::GetLane(hn::MaxOfLanes(kLanes, largest_error)));
    held_ += detail::round_up(count, lanes);
    return true;
  }

  /// Adds the held values to the sum, 104 bits at a time.
  HWY_INLINE void drain(double* values, double largest) {
    const hn::RebindToUnsigned<decltype(kLanes)> as_bits;
    const auto offset_for = [](int field) {
      return (static_cast<std::uint64_t>(field) << 52) | (std::uint64_t{1} << 51);
    };
    while (largest != 0) {
      // The exponent fields of the two offsets.
      const int high = static_cast<int>(std::bit_cast<std::uint64_t>(largest) >> 52) + 2;
      const int low = std::max(high - 52, 1);
      const Vector high_offset = hn::BitCast(kLanes, hn::Set(as_bits, offset_for(high)));
      const Vector low_offset = hn::BitCast(kLanes, hn::Set(as_bits, offset_for(low)));
      auto high_sum = hn::Zero(as_bits);
      auto low_sum = hn::Zero(as_bits);
      Vector largest_rest = hn::Zero(kLanes);
      for (std::size_t index = 0; index < held_; index += hn::Lanes(kLanes)) {
        Vector rest = hn::LoadU(kLanes, values + index);
        const Vector with_high = hn::Add(rest, high_offset);
        rest = hn::Sub(rest, hn::Sub(with_high, high_offset));
        const Vector with_low = hn::Add(rest, low_offset);
        rest = hn::Sub(rest, hn::Sub(with_low, low_offset));
        high_sum = hn::Add(high_sum, hn::BitCast(as_bits, with_high));
        low_sum = hn::Add(low_sum, hn::BitCast(as_bits, with_low));
        largest_rest = hn::Max(largest_rest, hn::Abs(rest));
        hn::StoreU(rest, kLanes, values + index);
      }
      const auto add_units = [&](auto sums, int field) HWY_ATTR {
        const std::uint64_t units =
            hn::GetLane(hn::SumOfLanes(as_bits, sums)) - (held_ * offset_for(field));
        add(ExactNumber::of(static_cast<std::int64_t>(units)), {.exponent = field - 1075});
      };
      add_units(high_sum, high);
      add_units(low_sum, low);
      largest = hn::GetLane(hn::MaxOfLanes(kLanes, largest_rest));
    }
  }

  alignas(64) std::array<double, kBlock> products_{};
  alignas(64) std::array<double, kBlock> errors_{};
  std::size_t held_ = 0;
  double largest_product_ = 0;
  double largest_error_ = 0;
  ExactSum::Words words_;
  bool is_negated_;
  std::uint64_t additions_ = 0;
};

/// Copies `tile.count()` elements of one of the box's two arrays, from `first` on.
void gather(ConstView array, BoxCopy box, bool is_output, std::uint64_t first, View tile) {
  if (is_output) box = box.reversed();
  copy_box(array, tile, box.packing(first, tile.count()));
}

/// Reads f64 where they lie.
void add_rows(const Products& terms, BlockSum& sum) {
  const BoxCopy& box = terms.box;
  const bool multiplies = terms.y.count() > 0;
  const auto* const x = static_cast<const double*>(terms.x.data());
  const auto* const y = static_cast<const double*>(terms.y.data());
  for_each_band(box, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) HWY_ATTR {
    for (std::size_t row = 0; row < rows; ++row) {
      sum.add_row(x + place.input + (row * box.outer[0].input_stride),
                  multiplies ? y + place.output + (row * box.outer[0].output_stride) : nullptr,
                  length);
    }
  });
}

/// Copies other dtypes, and short rows, into dense tiles first.
void add_tiles(const Products& terms, BlockSum& sum) {
  const BoxCopy& box = terms.box;
  const bool multiplies = terms.y.count() > 0;
  const bool is_float = is_castable_float(terms.x.dtype());
  const DType dtype = is_float ? DType::f64 : terms.x.dtype();
  std::array<std::array<double, BlockSum::kBlock>, 2> tiles{};
  for (std::uint64_t first = 0; first < box.count; first += BlockSum::kBlock) {
    const std::size_t count = std::min<std::uint64_t>(BlockSum::kBlock, box.count - first);
    gather(terms.x, box, false, first, {tiles[0].data(), count, dtype});
    if (multiplies) gather(terms.y, box, true, first, {tiles[1].data(), count, dtype});
    if (is_float) {
      sum.add_row(tiles[0].data(), multiplies ? tiles[1].data() : nullptr, count);
      continue;
    }
    with_integer_type(dtype, [&]<class T>(T) {
      for (std::size_t index = 0; index < count; ++index) {
        sum.add(
            ExactNumber::of(element_at<T>(tiles[0].data(), index)),
            multiplies ? ExactNumber::of(element_at<T>(tiles[1].data(), index)) : ExactNumber());
      }
    });
  }
}

void add_terms(const Products& terms, ExactSum::Words words) {
  BlockSum sum(words, terms.is_negated);
  const bool are_f64 =
      terms.x.dtype() == DType::f64 && (terms.y.count() == 0 || terms.y.dtype() == DType::f64);
  are_f64&& terms.box.row_length >= 16 ? add_rows(terms, sum) : add_tiles(terms, sum);
  sum.flush();
}

void search(ConstView values, const BoxCopy& box, Extreme extreme, std::span<std::uint64_t> found) {
  std::array<double, BlockSum::kBlock> tile{};
  const bool is_float = is_castable_float(values.dtype());
  for (std::uint64_t first = 0; first < box.count; first += tile.size()) {
    const std::size_t count = std::min<std::uint64_t>(tile.size(), box.count - first);
    gather(values, box, false, first, {tile.data(), count, is_float ? DType::f64 : values.dtype()});
    const auto search_as = [&]<class T>(T) HWY_ATTR {
      const auto key_at = [&](std::size_t index) {
        return key_of(element_at<T>(tile.data(), index), extreme);
      };
      std::uint64_t best = 0;
      for (std::size_t index = 0; index < count; ++index) best = std::max(best, key_at(index));
      if (first > 0 && best <= found[0]) return;
      std::size_t index = 0;
      while (key_at(index) != best) ++index;
      found[0] = best;
      found[1] = ~(first + index);
    };
    is_float ? search_as(double{}) : with_integer_type(values.dtype(), search_as);
  }
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(add_terms);
HWY_EXPORT(search);

void add_products(const Products& terms, std::span<std::int64_t, kSumWords> words) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(add_terms)(terms, words);
  ExactSum::carry(words);
}

void find_extreme(ConstView values, const BoxCopy& box, Extreme extreme,
                  std::span<std::uint64_t, kExtremeWords> found) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(search)(values, box, extreme, found);
}

}  // namespace meshard::kernels::host
#endif
