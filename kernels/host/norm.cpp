#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/norm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// Element i goes to partial sum i % 16 at any vector width, so all targets round alike.
constexpr std::size_t kPartials = 16;
using Partials = std::array<double, kPartials>;

template <class T, class D, class Part>
HWY_INLINE void add_square(D d, Part part, const void* input, double* partial) {
  const auto value = part.template load<T>(d, input);
  hn::StoreU(hn::Add(hn::LoadU(d, partial), hn::Mul(value, value)), d, partial);
}

template <class T>
HWY_NOINLINE double sum_squares_of(const void* input, std::size_t count) {
  const hn::CappedTag<double, kPartials> d;
  const std::size_t lanes = hn::Lanes(d);
  Partials partials{};
  std::size_t index = 0;
  for (; index + kPartials <= count; index += kPartials) {
    for (std::size_t lane = 0; lane < kPartials; lane += lanes) {
      add_square<T>(d, Whole{index + lane}, input, &partials[lane]);
    }
  }
  // A copy, because the tail's variable index would keep the sums above out of registers.
  Partials last = partials;
  for (; index < count; index += lanes) {
    const Tail tail{.index = index, .count = std::min(lanes, count - index)};
    add_square<T>(d, tail, input, &last[index % kPartials]);
  }
  return std::accumulate(last.begin(), last.end(), 0.0);
}

double sum_squares(ConstView input) {
  return with_float_type(
      input.dtype(), [&]<class T>(T) { return sum_squares_of<T>(input.data(), input.count()); });
}

template <class Body>
auto with_narrow_float(DType dtype, Body body) {
  if (dtype == DType::f32) return body(float{});
  return dtype == DType::f16 ? body(Float16{}) : body(BFloat16{});
}

// Magnitudes are in the order of their bits, and NaN comes after them.
template <class T>
HWY_NOINLINE float largest_of(const void* input, std::size_t count) {
  const hn::ScalableTag<float> d;
  const hn::RebindToSigned<decltype(d)> di;
  auto largest = hn::Zero(di);
  std::size_t index = 0;
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(Whole{index}.load<T>(d, input))));
  }
  if (index < count) {
    const Tail tail{.index = index, .count = count - index};
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(tail.load<T>(d, input))));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(di, largest)));
}

float find_largest(ConstView input) {
  return with_narrow_float(input.dtype(),
                           [&]<class T>(T) { return largest_of<T>(input.data(), input.count()); });
}

template <class T>
struct Multiply {
  void* values;
  float factor;

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    const auto product = hn::Mul(part.template load<T>(d, values), hn::Set(d, factor));
    part.template store<T>(d, product, values);
  }
};

template <class T>
HWY_NOINLINE void multiply_as(View values, float factor) {
  for_each_vector(hn::ScalableTag<float>(), values.count(),
                  Multiply<T>{.values = values.data(), .factor = factor});
}

void multiply(View values, float factor) {
  with_narrow_float(values.dtype(), [&]<class T>(T) { multiply_as<T>(values, factor); });
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(sum_squares);
HWY_EXPORT(find_largest);
HWY_EXPORT(multiply);

double sum_of_squares(ConstView input) {
  const StandardFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(sum_squares)(input);
}

double largest_magnitude(ConstView input) {
  const StandardFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(find_largest)(input);
}

void scale(View values, float factor) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(multiply)(values, factor);
}

}  // namespace meshard::kernels::host
#endif
