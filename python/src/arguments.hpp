// Python's forms of meshard's enums and of its other small arguments.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string_view>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "meshard/meshard.hpp"

namespace meshard::python {

namespace nb = nanobind;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it is for the includers.

/// Any Python object. In type stubs it appears as the alias of that name in meshard.typing.
template <nb::detail::descr kAlias>
class Typed : public nb::object {
 public:
  // NOLINTNEXTLINE(readability-identifier-naming): nanobind looks for this name.
  static constexpr auto Name = nb::detail::const_name("meshard.typing.") + kAlias;
  static bool check_(nb::handle /*value*/) { return true; }  // NOLINT(*-identifier-naming)
  using object::object;
};

using ArrayArgument = Typed<nb::detail::const_name("Array")>;
using DTypeArgument = Typed<nb::detail::const_name("DTypeLike")>;
using DeviceArgument = Typed<nb::detail::const_name("Device")>;
using OpArgument = Typed<nb::detail::const_name("Op")>;
using OrderArgument = Typed<nb::detail::const_name("SumOrder")>;
using NormArgument = Typed<nb::detail::const_name("Norm")>;

/// The enumerator whose place in `names` has the string. `role` is for the error.
template <class Enum, std::size_t kCount>
Enum choice(nb::handle given, const std::array<std::string_view, kCount>& names,
            std::string_view role) {
  std::string_view text;
  if (nb::try_cast(given, text)) {
    for (std::size_t index = 0; index < kCount; ++index) {
      if (names[index] == text) return static_cast<Enum>(index);
    }
  }
  detail::refuse("{} is {}, but must be one of {}", role, nb::repr(given).c_str(),
                 detail::join(names));
}

/// NumPy's and PyTorch's names, in the order of DType.
inline constexpr std::array<std::string_view, 17> kDTypeNames = {
    "float64", "float32", "float16", "bfloat16",      "int8",       "uint8",
    "int32",   "uint32",  "int64",   "uint64",        "complex64",  "complex128",
    "int16",   "uint16",  "bool",    "float8_e4m3fn", "float8_e5m2"};
inline constexpr std::array<std::string_view, 2> kDeviceNames = {"cpu", "cuda"};

inline std::string_view python_name(DType dtype) {
  return kDTypeNames.at(static_cast<std::size_t>(dtype));
}

inline std::string_view python_name(Device device) {
  return kDeviceNames.at(static_cast<std::size_t>(device));
}

/// From a name, a NumPy scalar type, or a dtype of NumPy or PyTorch.
inline DType dtype_from(nb::handle given) {
  const nb::str name(nb::getattr(given, "__name__", given));
  return choice<DType>(name.attr("removeprefix")("torch."), kDTypeNames, "the dtype");
}

inline Device device_from(nb::handle given) {
  return choice<Device>(given, kDeviceNames, "the device");
}

inline Op op_from(nb::handle given) {
  static constexpr auto kNames = [] {
    std::array<std::string_view, static_cast<std::size_t>(Op::bit_xor) + 1> names;
    for (std::size_t op = 0; op < names.size(); ++op) names[op] = name_of(static_cast<Op>(op));
    return names;
  }();
  return choice<Op>(given, kNames, "the op");
}

inline SumOrder order_from(nb::handle given) {
  static constexpr std::array kNames = {name_of(SumOrder::automatic), name_of(SumOrder::ordered),
                                        name_of(SumOrder::native)};
  return choice<SumOrder>(given, kNames, "the order");
}

inline Norm norm_from(nb::handle given) {
  return choice<Norm>(given, std::array<std::string_view, 2>{"two", "max"}, "the norm");
}

template <class T>
std::optional<T> unless_none(nb::handle given, T (*convert)(nb::handle)) {
  return given.is_none() ? std::nullopt : std::optional(convert(given));
}

inline std::optional<std::chrono::duration<double>> seconds(std::optional<double> count) {
  return count ? std::optional(std::chrono::duration<double>(*count)) : std::nullopt;
}

using ShapeTuple = nb::typed<nb::tuple, int, nb::ellipsis>;

inline ShapeTuple as_tuple(const Shape& shape) { return {nb::tuple(nb::cast(shape))}; }

}  // namespace meshard::python
