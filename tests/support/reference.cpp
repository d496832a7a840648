#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "meshard/cast.hpp"

namespace meshard::test {
namespace {

constexpr std::size_t kGuardBytes = 128;
constexpr std::byte kGuard{0xA5};

struct Format {
  int fraction_bits;
  int bias;

  [[nodiscard]] int exponent_of(double value) const {
    return std::max(value == 0 ? -bias : std::ilogb(value), 1 - bias);
  }
};

Format format_of(DType dtype) {
  if (dtype == DType::f8_e4m3) return {.fraction_bits = 3, .bias = 7};
  if (dtype == DType::f8_e5m2) return {.fraction_bits = 2, .bias = 15};
  if (dtype == DType::f16) return {.fraction_bits = 10, .bias = 15};
  return {.fraction_bits = dtype == DType::bf16 ? 7 : 23, .bias = 127};
}

double decode(Format format, int bits) {
  const int one = 1 << format.fraction_bits;
  const int fraction = bits % one;
  const int exponent = bits % 0x8000 / one;
  double magnitude = 0;
  if (exponent == (2 * format.bias) + 1) {
    magnitude = fraction == 0 ? kInfinity : std::numeric_limits<double>::quiet_NaN();
  } else {
    magnitude = std::ldexp(exponent == 0 ? fraction : one + fraction,
                           std::max(exponent, 1) - format.bias - format.fraction_bits);
  }
  return bits >= 0x8000 ? -magnitude : magnitude;
}

double decode_float8(DType dtype, int bits) {
  const double sign = bits >= 0x80 ? -1 : 1;
  // e4m3 has numbers where other formats have infinity and all but one NaN.
  if (dtype == DType::f8_e4m3 && bits % 0x80 >= 0x78 && bits % 0x80 < 0x7F)
    return sign * (256 + (32 * (bits % 8)));
  return std::copysign(decode(format_of(dtype), bits % 0x80), sign);
}

/// `value` is one of the format's.
std::uint16_t encode(Format format, double value) {
  const int one = 1 << format.fraction_bits;
  int bits = 0x7FFF;
  if (std::isinf(value)) {
    bits = ((2 * format.bias) + 1) * one;
  } else if (!std::isnan(value)) {
    const int exponent = format.exponent_of(value);
    bits = ((exponent + format.bias - 1) * one) +
           static_cast<int>(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  }
  return static_cast<std::uint16_t>(bits + (std::signbit(value) ? 0x8000 : 0));
}

template <class T>
T load(ConstView view, std::size_t index) {
  T value{};
  std::memcpy(&value, view.slice(index, 1).data(), sizeof(T));
  return value;
}

template <class T>
void store(T value, View view, std::size_t index) {
  std::memcpy(view.slice(index, 1).data(), &value, sizeof(T));
}

double combine(Op op, double left, double right) {
  if (op == Op::prod) return left * right;
  if (op <= Op::avg || std::isnan(left) || std::isnan(right)) return left + right;
  const bool less = std::pair(left, !std::signbit(left)) < std::pair(right, !std::signbit(right));
  return less == (op == Op::min) ? left : right;
}

}  // namespace

double round_to(DType dtype, double value) {
  if (dtype == DType::f8_e4m3 && std::abs(value) > 448) return std::copysign(448, value);
  if (dtype == DType::f64 || !std::isfinite(value)) return value;
  const Format format = format_of(dtype);
  const double ulp = std::ldexp(1, format.exponent_of(value) - format.fraction_bits);
  const double rounded = std::nearbyint(value / ulp) * ulp;
  const bool fits = dtype == DType::f8_e4m3 || std::abs(rounded) < std::ldexp(2, format.bias);
  return fits ? rounded : std::copysign(kInfinity, value);
}

std::vector<double> quantized(std::vector<double> values, std::size_t block) {
  for (std::size_t first = 0; first < values.size(); first += block) {
    const std::span run = std::span(values).subspan(first, std::min(block, values.size() - first));
    double scale = 0x1p-126;
    for (const double value : run) {
      if (!std::isfinite(value)) scale = std::numeric_limits<double>::quiet_NaN();
      while (std::abs(value) > 448 * scale) scale *= 2;
    }
    for (double& value : run) value = round_to(DType::f8_e4m3, value / scale) * scale;
  }
  return values;
}

std::vector<double> dequantized(ConstView codes, ConstView scales, std::size_t block) {
  std::vector<double> values = read(codes);
  const std::vector<double> factors = read(scales);
  for (std::size_t index = 0; index < values.size(); ++index)
    values[index] *= factors.at(index / block);
  return values;
}

std::vector<double> read(ConstView view) {
  std::vector<std::byte> copy(view.device() == Device::host ? 0 : view.bytes());
  if (!copy.empty()) {
    const View on_host(copy.data(), view.count(), view.dtype());
    cast(view, on_host);
    view = on_host;
  }
  std::vector<double> values(view.count());
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (view.dtype() == DType::f64) {
      values[index] = load<double>(view, index);
    } else if (view.dtype() == DType::f32) {
      values[index] = load<float>(view, index);
    } else if (size_of(view.dtype()) == 1) {
      values[index] = decode_float8(view.dtype(), load<std::uint8_t>(view, index));
    } else {
      values[index] = decode(format_of(view.dtype()), load<std::uint16_t>(view, index));
    }
  }
  return values;
}

void write(std::span<const double> values, View view) {
  std::vector<std::byte> copy(view.device() == Device::host ? 0 : view.bytes());
  const View on_host = copy.empty() ? view : View(copy.data(), values.size(), view.dtype());
  for (std::size_t index = 0; index < values.size(); ++index) {
    const double value = round_to(view.dtype(), values[index]);
    if (view.dtype() == DType::f64) {
      store(value, on_host, index);
    } else if (view.dtype() == DType::f32) {
      store(static_cast<float>(value), on_host, index);
    } else {
      store(encode(format_of(view.dtype()), value), on_host, index);
    }
  }
  if (!copy.empty()) cast(on_host, view.slice(0, values.size()));
}

std::vector<double> random_values(std::mt19937_64& random, DType dtype, std::size_t count) {
  std::vector<double> values(count);
  for (double& value : values) {
    const double unit = std::ldexp(static_cast<double>(random() >> 11), -52) - 1;
    value = round_to(dtype, std::ldexp(unit, static_cast<int>(random() % 24) - 12));
  }
  return values;
}

testing::AssertionResult holds(ConstView view, const std::vector<double>& expected) {
  const std::vector<double> actual = read(view);
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const double got = actual[index];
    const double want = expected[index];
    if (std::isnan(got) && std::isnan(want)) continue;
    if (got != want || std::signbit(got) != std::signbit(want)) {
      return testing::AssertionFailure() << name_of(view.dtype()) << " element " << index << " of "
                                         << actual.size() << " is " << got << ", not " << want;
    }
  }
  return testing::AssertionSuccess();
}

// An f32 sum, product or quotient that is worked out in f64 and then rounded is the correctly
// rounded one, because f64 has more than twice the digits.
std::vector<double> ReferenceReduction::result() const {
  const DType wide =
      input_dtype == DType::f64 || output_dtype == DType::f64 ? DType::f64 : DType::f32;
  std::vector<double> results(inputs[0].size());
  std::vector<double> level;
  for (std::size_t index = 0; index < results.size(); ++index) {
    level.clear();
    for (const std::vector<int>& node : nodes) {
      level.push_back(inputs[node[0]][index]);
      for (std::size_t next = 1; next < node.size(); ++next) {
        level.back() = round_to(wide, combine(op, level.back(), inputs[node[next]][index]));
      }
    }
    while (level.size() > 1) {
      for (std::size_t left = 0; left < level.size(); left += 2) {
        level[left / 2] = left + 1 < level.size()
                              ? round_to(wide, combine(op, level[left], level[left + 1]))
                              : level[left];
      }
      level.resize((level.size() + 1) / 2);
    }
    double value = round_to(wide, level[0] / divisor);
    if (!added.empty()) value = round_to(wide, value + added[index]);
    results[index] = round_to(output_dtype, value);
  }
  return results;
}

Guarded::Guarded(std::size_t count, DType dtype, std::size_t misalignment)
    : count_(count),
      dtype_(dtype),
      begin_(kGuardBytes + misalignment),
      bytes_(begin_ + (count * size_of(dtype)) + kGuardBytes, kGuard) {}

Guarded::Guarded(const std::vector<double>& values, DType dtype, std::size_t misalignment)
    : Guarded(values.size(), dtype, misalignment) {
  write(values, view());
}

View Guarded::view() { return {&bytes_[begin_], count_, dtype_}; }

bool Guarded::guards_intact() const {
  const auto intact = [](std::span<const std::byte> guard) {
    return std::all_of(guard.begin(), guard.end(), [](std::byte byte) { return byte == kGuard; });
  };
  return intact(std::span(bytes_).first(begin_)) && intact(std::span(bytes_).last(kGuardBytes));
}

}  // namespace meshard::test
