#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "meshard/shape.hpp"
#include "meshard/version.h"

namespace meshard {

/// As an axis's size: whatever the other axes leave.
inline constexpr int kRest = -1;

/// An axis of a mesh. Its name is made of letters, digits and underscores.
struct Axis {
  std::string name;
  int size = kRest;

  friend bool operator==(const Axis&, const Axis&) = default;
};

/// One axis, as "dp", or several, as {"dp", "tp"}.
class AxisNames : public std::vector<std::string> {
  // A std::string would take two names in braces for the two ends of one.
  struct Name {
    template <std::convertible_to<std::string_view> Text>
    Name(const Text& given) : text(given) {}

    std::string_view text;
  };

 public:
  AxisNames() = default;
  AxisNames(std::vector<std::string> names) : vector(std::move(names)) {}

  AxisNames(std::initializer_list<Name> names) {
    for (const Name& name : names) emplace_back(name.text);
  }

  template <std::convertible_to<std::string_view> Text>
  AxisNames(const Text& name) : AxisNames({Name(name)}) {}
};

/// Reads axes as a command line gives them: "dp=3,tp=2". A bare name, or -1, means kRest.
[[nodiscard]] MESHARD_API std::vector<Axis> parse_axes(std::string_view text);

/// Local. Takes an axis for each dimension of a tensor, and chooses the sizes that are kRest so
/// that all multiply to `ranks`. It leaves as few ranks as possible without cells, and then cuts
/// the least surface. Among equals it cuts the earlier dimensions, whose faces are contiguous.
[[nodiscard]] MESHARD_API std::vector<Axis> choose_grid(std::vector<Axis> axes, const Shape& shape,
                                                        int ranks);

}  // namespace meshard
