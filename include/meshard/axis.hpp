#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace meshard {

/// As an axis's size: whatever the other axes leave.
inline constexpr int kRest = -1;

/// An axis of a mesh. Its name is made of letters, digits and underscores.
struct Axis {
  std::string name;
  int size = kRest;

  friend bool operator==(const Axis&, const Axis&) = default;
};

/// Reads axes as a command line gives them: "dp=3,tp=2". A bare name, or -1, means kRest.
[[nodiscard]] std::vector<Axis> parse_axes(std::string_view text);

}  // namespace meshard
