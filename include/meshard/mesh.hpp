#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "meshard/axis.hpp"
#include "meshard/context.hpp"
#include "meshard/group.hpp"

namespace meshard {

namespace detail {
struct MeshState;
}  // namespace detail

struct MeshOptions {
  /// The context rank at each position, row-major: all of them, or some. Empty means 0, 1, 2, ...
  std::vector<int> ranks{};
};

/// Ranks laid out on named axes, row-major: the last axis varies fastest.
/// Copies name the same mesh, and so do meshes made with the same arguments. A mesh and its groups
/// live while a copy, a sub-mesh, one of its groups or a tensor or model on it does. Dropping them
/// is local. A rank that is not in a mesh can hold it, but has no coordinates, groups or sub-meshes
/// in it.
class MESHARD_API Mesh {
 public:
  Mesh() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Collective over the context; all ranks give the same arguments. The sizes multiply to the
  /// number of ranks, and one of them may be kRest.
  Mesh(const Context& context, const std::vector<Axis>& axes, const MeshOptions& options = {});

  /// The axes, with kRest resolved.
  [[nodiscard]] const std::vector<Axis>& axes() const;

  /// The context rank at each position, row-major.
  [[nodiscard]] const std::vector<int>& ranks() const;

  [[nodiscard]] bool contains(int rank) const;

  [[nodiscard]] int size() const;
  [[nodiscard]] int size(std::string_view axis) const;

  /// This rank's place along an axis.
  [[nodiscard]] int coordinate(std::string_view axis) const;

  /// The context rank that lies `steps` further along an axis, or before this one if that is
  /// negative. Past an end it is kNobody, unless the axis is periodic.
  [[nodiscard]] int neighbor(std::string_view axis, int steps, bool periodic = false) const;

  /// The ranks that differ from this one only along `axes`, row-major in the order given. For one
  /// axis it is local. The first request for several is collective over the group.
  [[nodiscard]] Group group(const AxisNames& axes) const;

  /// The slice through this rank that keeps only `axes`, in the order given. Local.
  [[nodiscard]] Mesh submesh(const AxisNames& axes) const;

  /// The slice at one coordinate of an axis, without that axis, whichever rank asks. Local.
  [[nodiscard]] Mesh at(std::string_view axis, int coordinate) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const detail::MeshState> state_;
};

}  // namespace meshard
