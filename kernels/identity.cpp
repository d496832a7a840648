#include "kernels/identity.hpp"

#include <cstring>
#include <limits>

#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

namespace meshard::kernels {
namespace {

template <class T>
T identity_as(Op op) {
  using Limits = std::numeric_limits<T>;
  switch (op) {
    case Op::prod:
    case Op::logical_and: return 1;
    case Op::min: return Limits::has_infinity ? Limits::infinity() : Limits::max();
    case Op::max: return Limits::has_infinity ? static_cast<T>(-Limits::infinity()) : Limits::min();
    case Op::bit_and: return static_cast<T>(-1);
    default: return 0;
  }
}

}  // namespace

Pattern identity_of(Op op, DType dtype) {
  Pattern pattern{};
  const auto put = [&](auto value) { std::memcpy(pattern.data(), &value, sizeof(value)); };
  if (is_castable_float(dtype)) {
    const auto value = identity_as<double>(op);
    host::cast({&value, 1}, {pattern.data(), 1, dtype});
  } else if (dtype == DType::boolean) {
    put(identity_as<bool>(op));
  } else if (detail::is_integer(dtype)) {
    with_integer_type(dtype, [&]<class T>(T) { put(identity_as<T>(op)); });
  } else if (detail::is_located(dtype)) {
    with_located_type(dtype, [&]<class T>(Located<T>) { put(Located<T>{identity_as<T>(op), -1}); });
  }
  for (std::size_t at = size_of(dtype); at < pattern.size(); ++at)
    pattern[at] = pattern[at - size_of(dtype)];
  return pattern;
}

}  // namespace meshard::kernels
