#include "meshard/mesh.hpp"

#include <algorithm>
#include <numeric>

#include "comm/api/mesh_state.hpp"
#include "core/access.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"

namespace meshard {

using detail::Access;
using detail::MeshState;

namespace {

std::vector<int> checked_order(std::vector<int> order, int size) {
  if (order.empty()) {
    order.resize(size);
    std::iota(order.begin(), order.end(), 0);
  }
  std::vector<bool> seen(size);
  for (const int rank : order) {
    if (rank < 0 || rank >= size) {
      detail::refuse("the mesh lists rank {}, but ranks run from 0 to {}", rank, size - 1);
    }
    if (seen[rank]) detail::refuse("the mesh lists rank {} twice", rank);
    seen[rank] = true;
  }
  return order;
}

std::shared_ptr<const MeshState> make_state(std::shared_ptr<detail::Runtime> runtime,
                                            std::string identity, detail::MeshShape shape,
                                            std::vector<int> ranks) {
  const auto own = std::find(ranks.begin(), ranks.end(), runtime->topology().rank);
  std::optional<int> position;
  if (own != ranks.end()) position = static_cast<int>(own - ranks.begin());
  return std::make_shared<const MeshState>(MeshState{.runtime = std::move(runtime),
                                                     .identity = std::move(identity),
                                                     .shape = std::move(shape),
                                                     .ranks = std::move(ranks),
                                                     .position = position});
}

}  // namespace

int MeshState::own_position() const {
  if (!position) {
    detail::refuse("rank {} is not in the mesh {}, which has {}; ask Mesh::contains first",
                   runtime->topology().rank, detail::describe_axes(shape.axes()),
                   detail::describe_ranks(ranks));
  }
  return *position;
}

std::vector<int> MeshState::ranks_along(const std::vector<std::string>& axes) const {
  std::vector<int> slice = shape.slice(own_position(), axes);
  for (int& entry : slice) entry = ranks[entry];
  return slice;
}

Mesh::Mesh(const Context& context, const std::vector<Axis>& axes, const MeshOptions& options) {
  const std::shared_ptr<detail::Runtime>& runtime = Access::pointer(context);
  const detail::SetupLock setting_up = runtime->lock_setup();
  runtime->world().bootstrap().agree(
      "making a mesh",
      fmt::format("axes {}\nranks [{}]", detail::describe_axes(axes), detail::join(options.ranks)));
  std::vector<int> ranks = checked_order(options.ranks, context.size());
  detail::MeshShape shape(axes, static_cast<int>(ranks.size()), !options.ranks.empty());
  std::string identity = fmt::format("{} {}", detail::describe_axes(shape.axes()),
                                     detail::fingerprint(detail::join(ranks)));
  state_ = make_state(runtime, std::move(identity), std::move(shape), std::move(ranks));
  if (!state_->position) return;
  // Made now, while all ranks are here, so that asking for one later needs no one else.
  for (const Axis& axis : axes) static_cast<void>(group(axis.name));
}

const std::vector<Axis>& Mesh::axes() const { return Access::state(*this).shape.axes(); }
const std::vector<int>& Mesh::ranks() const { return Access::state(*this).ranks; }
int Mesh::size() const { return static_cast<int>(ranks().size()); }
int Mesh::size(std::string_view axis) const { return Access::state(*this).shape.size(axis); }

bool Mesh::contains(int rank) const { return std::ranges::count(ranks(), rank) > 0; }

int Mesh::coordinate(std::string_view axis) const {
  const MeshState& state = Access::state(*this);
  return state.shape.coordinate(state.own_position(), axis);
}

Group Mesh::group(const AxisNames& axes) const {
  const MeshState& state = Access::state(*this);
  return state.runtime->handle(
      state.runtime->group(state.identity, detail::join(axes, "+"), state.ranks_along(axes)));
}

Mesh Mesh::submesh(const AxisNames& axes) const {
  const MeshState& state = Access::state(*this);
  std::vector<int> kept_ranks = state.ranks_along(axes);
  std::vector<Axis> kept_axes;
  kept_axes.reserve(axes.size());
  for (const std::string& axis : axes) kept_axes.push_back({.name = axis, .size = size(axis)});
  detail::MeshShape shape(std::move(kept_axes), static_cast<int>(kept_ranks.size()));
  return Access::make<Mesh>(
      make_state(state.runtime, state.identity, std::move(shape), std::move(kept_ranks)));
}

Mesh Mesh::at(std::string_view axis, int coordinate) const {
  const MeshState& state = Access::state(*this);
  if (coordinate < 0 || coordinate >= size(axis)) {
    detail::refuse("the axis \"{}\" has no coordinate {}: they run from 0 to {}", axis, coordinate,
                   size(axis) - 1);
  }
  std::vector<Axis> kept_axes = axes();
  kept_axes.erase(kept_axes.begin() + state.shape.index_of(axis));
  if (kept_axes.empty()) {
    detail::refuse("the mesh has no axis but \"{}\", and a slice of it would have none", axis);
  }
  std::vector<int> kept_ranks;
  for (int position = 0; position < size(); ++position) {
    if (state.shape.coordinate(position, axis) == coordinate)
      kept_ranks.push_back(state.ranks[position]);
  }
  detail::MeshShape shape(std::move(kept_axes), static_cast<int>(kept_ranks.size()));
  return Access::make<Mesh>(
      make_state(state.runtime, state.identity, std::move(shape), std::move(kept_ranks)));
}

}  // namespace meshard
