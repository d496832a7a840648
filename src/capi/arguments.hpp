#pragma once

#include <cstring>
#include <optional>
#include <span>

#include "capi/boundary.hpp"
#include "meshard/axis.hpp"
#include "meshard/c/tensor.h"
#include "meshard/fill.hpp"
#include "meshard/layout.hpp"
#include "meshard/shape.hpp"
#include "meshard/view.hpp"

// C's arguments as C++'s. A number that is out of range stays so, and the C++ call refuses it in
// the way that tells the other ranks.

namespace meshard::capi {

template <class Enum>
Enum enum_of(std::int64_t number) {
  return static_cast<Enum>(number >= 0 && number < 255 ? number : 255);
}

inline DType dtype_of(meshard_dtype dtype) { return enum_of<DType>(std::int64_t{dtype} - 1); }
inline Device device_of(meshard_device device) { return enum_of<Device>(std::int64_t{device} - 1); }

std::optional<DType> dtype_or_default(meshard_dtype dtype);
std::optional<Device> device_or_default(meshard_device device);

inline View view_of(const meshard_view& view) {
  return {view.data, view.count, dtype_of(view.dtype), device_of(view.device)};
}

meshard_view to_c(ConstView view);
meshard_box to_c(const Box& box);

template <class T>
std::span<const T> list_of(const T* entries, std::size_t count, std::string_view name) {
  return {count > 0 ? needed(entries, name) : entries, count};
}

Shape shape_of(const std::int64_t* sizes, std::size_t ndim, std::string_view name = "shape");

/// From "dp,tp". NULL and "" are no axes.
AxisNames axes_of(const char* list);

inline Split split_of(const char* text) { return parse_split(text != nullptr ? text : ""); }

inline auto filler_of(meshard_fill_function value_at, void* user) {
  return [function = NEEDED(value_at), user](Index index) { return function(index.data(), user); };
}

void check_stamp(std::size_t stamped, std::size_t known);

/// Options of an earlier version are shorter, and the fields that they lack keep their defaults.
template <class Options>
Options completed(const Options* given, Options defaults) {
  if (given == nullptr) return defaults;
  check_stamp(given->struct_size, sizeof(Options));
  std::memcpy(&defaults, given, given->struct_size);
  // A later version's field may lie there, which must not be ignored.
  if constexpr (requires { defaults.reserved; }) {
    if (defaults.reserved != 0) throw BadArgument("the options' field `reserved` must be 0");
  }
  if constexpr (requires { defaults.reserved2; }) {
    if (defaults.reserved2 != 0) throw BadArgument("the options' field `reserved2` must be 0");
  }
  return defaults;
}

}  // namespace meshard::capi
