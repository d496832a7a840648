#include "layout/mesh_shape.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <set>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard {

std::vector<Axis> parse_axes(std::string_view text) {
  std::vector<Axis> axes;
  for (const std::string_view entry : detail::split(text, ',')) {
    const std::vector<std::string_view> parts = detail::split(entry, '=');
    const auto size = parts.size() == 1 ? kRest : detail::parse_number<int>(parts[1]);
    if (parts.size() > 2 || parts[0].empty() || !size) {
      detail::refuse(R"(the mesh "{}" has the entry "{}"; write each axis as in "dp=4,tp=2")", text,
                     entry);
    }
    axes.push_back({.name = std::string(parts[0]), .size = *size});
  }
  return axes;
}

namespace detail {
namespace {

void check_axes(const std::vector<Axis>& axes) {
  if (axes.empty()) refuse("a mesh needs at least one axis");
  std::set<std::string_view> seen;
  int inferred = 0;
  for (const Axis& axis : axes) {
    if (!is_identifier(axis.name)) {
      refuse("\"{}\" cannot name an axis: use letters, digits and underscores", axis.name);
    }
    if (!seen.insert(axis.name).second) {
      refuse("the mesh {} has the axis \"{}\" twice", describe_axes(axes), axis.name);
    }
    if (axis.size < 1 && axis.size != kRest) {
      refuse("the mesh axis \"{}\" has size {}, but must have at least 1", axis.name, axis.size);
    }
    if (axis.size == kRest && ++inferred > 1) {
      refuse("the mesh {} leaves two sizes open, but only one can be inferred",
             describe_axes(axes));
    }
  }
}

}  // namespace

std::string describe_axes(const std::vector<Axis>& axes) {
  std::vector<std::string> entries;
  entries.reserve(axes.size());
  for (const Axis& axis : axes) {
    entries.push_back(axis.size == kRest ? axis.name : fmt::format("{}={}", axis.name, axis.size));
  }
  return join(entries, ",");
}

MeshShape::MeshShape(std::vector<Axis> axes, int positions, bool listed) : axes_(std::move(axes)) {
  check_axes(axes_);
  std::int64_t fixed = 1;
  Axis* inferred = nullptr;
  for (Axis& axis : axes_) {
    if (axis.size == kRest) inferred = &axis;
    if (axis.size != kRest) fixed *= axis.size;
    if (fixed > std::numeric_limits<int>::max()) {
      refuse("the mesh {} needs more ranks than MPI can count", describe_axes(axes_));
    }
  }
  if (inferred != nullptr ? positions % fixed != 0 : positions != fixed) {
    refuse("the mesh {} needs {}{}, but {} has {}; change the mesh or {}", describe_axes(axes_),
           inferred != nullptr ? "a multiple of " : "", counted(fixed, "rank"),
           listed ? "its list of ranks" : "the world", positions,
           listed ? "the list" : "mpirun's -np");
  }
  if (inferred != nullptr) inferred->size = static_cast<int>(positions / fixed);
  for (const Axis& axis : axes_) strides_.push_back(positions /= axis.size);
}

std::vector<int> MeshShape::slice(int position, const std::vector<std::string>& axes) const {
  if (axes.empty()) refuse("name at least one axis of the mesh {}", describe_axes(axes_));
  std::vector<int> positions = {position};
  for (const std::string& axis : axes) {
    const int step = stride(index_of(axis));
    const int own = coordinate(position, axis);
    const int length = size(axis);
    if (std::count(axes.begin(), axes.end(), axis) > 1) {
      refuse("the axis \"{}\" is named twice in [{}]", axis, join(axes));
    }
    std::vector<int> widened;
    for (const int base : positions) {
      for (int index = 0; index < length; ++index) widened.push_back(base + ((index - own) * step));
    }
    positions = std::move(widened);
  }
  return positions;
}

int MeshShape::index_of(std::string_view axis) const {
  for (int index = 0; index < std::ssize(axes_); ++index) {
    if (axes_[index].name == axis) return index;
  }
  refuse("unknown axis \"{}\": the mesh is {}", axis, describe_axes(axes_));
}

}  // namespace detail
}  // namespace meshard
