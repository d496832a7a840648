#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

#include "meshard/view.hpp"

namespace meshard {

/// An element's index in each dimension of the whole tensor.
using Index = std::span<const std::int64_t>;

/// Any integer. Not a float, so that a call which leaves the seed out does not compile.
struct Seed {
  template <std::integral Integer>
  Seed(Integer number) : value(static_cast<std::uint64_t>(number)) {}

  std::uint64_t value;
};

namespace detail {

/// A function of the index, which is called a row at a time so that it can be inlined.
struct RowFiller {
  template <class Function>
  static RowFiller of(Function& value_at) {
    using Result = std::remove_cvref_t<std::invoke_result_t<Function&, Index>>;
    using Integer = std::conditional_t<std::is_signed_v<Result>, std::int64_t, std::uint64_t>;
    using Held = std::conditional_t<std::is_integral_v<Result>, Integer, Result>;
    return {kDTypeOf<Held>, [&value_at](std::span<std::int64_t> index, View row) {
              for (Held& value : row.as<Held>()) {
                value = value_at(Index(index));
                if (!index.empty()) ++index.back();
              }
            }};
  }

  DType given;
  std::function<void(std::span<std::int64_t> first, View row)> fill_row;
};

}  // namespace detail
}  // namespace meshard
