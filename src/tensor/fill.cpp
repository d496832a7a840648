#include "tensor/fill.hpp"

#include <cmath>
#include <cstring>

#include "core/views.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

bool is_wide_integer(DType dtype) { return dtype == DType::i64 || dtype == DType::u64; }

bool can_fill(DType given, DType dtype) {
  if (is_wide_integer(given)) return dtype < DType::f8_e4m3;
  return castable(given, dtype) || (is_castable_float(given) && is_complex(dtype));
}

void narrow_integers(ConstView given, View output) {
  const std::size_t size = size_of(output.dtype());
  for (std::size_t index = 0; index < given.count(); ++index) {
    std::uint64_t value = static_cast<const std::uint64_t*>(given.data())[index];
    if (output.dtype() == DType::boolean) value = value != 0 ? 1 : 0;
    std::memcpy(output.slice(index, 1).data(), &value, size);
  }
}

void convert_values(ConstView given, View output) {
  if (castable(given.dtype(), output.dtype())) {
    kernels::host::cast(given, output);
    return;
  }
  if (!is_castable_float(output.dtype()) && !is_complex(output.dtype())) {
    narrow_integers(given, output);
    return;
  }
  std::vector<double> reals(given.count());
  const auto widen = [](auto integer) { return static_cast<double>(integer); };
  if (given.dtype() == DType::i64)
    std::ranges::transform(given.as<std::int64_t>(), reals.begin(), widen);
  if (given.dtype() == DType::u64)
    std::ranges::transform(given.as<std::uint64_t>(), reals.begin(), widen);
  if (is_castable_float(given.dtype())) kernels::host::cast(given, reals);
  if (is_complex(output.dtype())) {
    std::vector<double> pairs(2 * reals.size());
    for (std::size_t index = 0; index < reals.size(); ++index) pairs[2 * index] = reals[index];
    reals = std::move(pairs);
  }
  kernels::host::cast(reals, as_real(output));
}

/// The nearest value of a float dtype that is `bound` or more, or else the nearest below `bound`.
double nearest_beside(double bound, DType dtype, bool below) {
  std::uint64_t bits = 0;
  double value = 0;
  const View held(&bits, 1, dtype);
  kernels::host::cast({&bound, 1}, held);
  kernels::host::cast(held, {&value, 1});
  if ((value < bound) == below) return value;
  // Floats of one sign are in the order of their bits.
  const std::uint64_t sign = std::uint64_t{1} << ((8 * size_of(dtype)) - 1);
  if (value == 0) bits = below ? sign : 0;
  bits = ((bits & sign) != 0) == below ? bits + 1 : bits - 1;
  kernels::host::cast(held, {&value, 1});
  return value;
}

DType real_dtype_for_random(DType dtype) {
  const DType real = as_real(View(nullptr, 0, dtype)).dtype();
  if (!is_castable_float(real)) {
    refuse("random numbers need a float or complex dtype, but the tensor is {}", name_of(real));
  }
  return real;
}

/// Has the filler write the box's elements from `begin` on, a row at a time.
void ask_for_values(const Box& box, std::size_t begin, View values, const RowFiller& filler) {
  std::vector<std::int64_t> index(box.shape.size());
  const std::size_t row_length = box.shape.empty() ? 1 : box.shape.back();
  for (std::size_t done = 0; done < values.count();) {
    auto rest = static_cast<std::int64_t>(begin + done);
    for (std::size_t dim = index.size(); dim-- > 0; rest /= box.shape[dim]) {
      index[dim] = box.offset[dim] + (rest % box.shape[dim]);
    }
    const View row = clamp(values, done, row_length - ((begin + done) % row_length));
    filler.fill_row(index, row);
    done += row.count();
  }
}

}  // namespace

void check_filler(const RowFiller& filler, DType dtype) {
  if (can_fill(filler.given, dtype)) return;
  refuse("the function gives {}, which cannot fill a tensor of {}",
         is_wide_integer(filler.given) ? "integers" : name_of(filler.given), name_of(dtype));
}

kernels::RandomFill uniform_fill(DType dtype, std::uint64_t seed, double low, double high) {
  const DType real = real_dtype_for_random(dtype);
  if (!(low < high) || !std::isfinite(high - low)) {
    refuse("a uniform fill needs a finite range with low < high, not {} to {}", low, high);
  }
  const double largest = nearest_beside(HUGE_VAL, real, /*below=*/true);
  if (low < -largest || high > largest) {
    refuse("the range from {} to {} passes the largest {}, which is {}", low, high, name_of(real),
           largest);
  }
  const double least = nearest_beside(low, real, /*below=*/false);
  const double most = nearest_beside(high, real, /*below=*/true);
  if (least > most) refuse("{} has no value from {} up to {}", name_of(real), low, high);
  return {.seed = seed, .shift = low, .scale = high - low, .least = least, .most = most};
}

kernels::RandomFill normal_fill(DType dtype, std::uint64_t seed, double mean, double deviation) {
  real_dtype_for_random(dtype);
  if (!std::isfinite(mean) || !std::isfinite(deviation) || deviation < 0) {
    refuse("a normal fill needs a finite mean and a deviation of 0 or more, not {} and {}", mean,
           deviation);
  }
  return {.normal = true, .seed = seed, .shift = mean, .scale = deviation};
}

void fill_patch(const Patch& patch, const RowFiller& filler) {
  if (!patch.takes_values) {
    patch.zero();
    return;
  }
  std::vector<std::byte> asked;
  patch.write([&](std::size_t begin, View converted) {
    asked.resize(converted.count() * size_of(filler.given));
    const View values(asked.data(), converted.count(), filler.given);
    ask_for_values(patch.box, begin, values, filler);
    convert_values(values, converted);
  });
}

void fill_patch(const Patch& patch, const kernels::RandomFill& fill) {
  if (!patch.takes_values || patch.count == 0) {
    patch.zero();
    return;
  }
  const std::vector strides = strides_of(patch.whole);
  kernels::Placing in_whole{.strides = strides};
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    in_whole.start += patch.box.offset[dim] * strides[dim];
  }
  const auto box = kernels::BoxCopy::of(patch.box.shape, in_whole, {0, patch.strides});
  DeviceStream& stream = patch.stream();
  kernels::launcher_for(stream).fill_random(
      stream, as_real(patch.memory), is_complex(patch.memory.dtype()) ? box.in_halves() : box,
      fill);
  stream.synchronize();
}

}  // namespace meshard::detail
