#include "meshard/mesh.hpp"

#include <algorithm>
#include <numeric>

#include "comm/api/context_state.hpp"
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

MeshState make_state(const std::shared_ptr<detail::Environment>& environment,
                     std::shared_ptr<detail::MeshGroups> groups, detail::MeshShape shape,
                     std::vector<int> ranks) {
  const auto own = std::find(ranks.begin(), ranks.end(), environment->topology().rank);
  std::optional<int> position;
  if (own != ranks.end()) position = static_cast<int>(own - ranks.begin());
  return {.environment = environment,
          .groups = std::move(groups),
          .shape = std::move(shape),
          .ranks = std::move(ranks),
          .position = position};
}

Mesh handle_of(MeshState state) {
  return Access::make<Mesh>(std::make_shared<const MeshState>(std::move(state)));
}

}  // namespace

int MeshState::own_position() const {
  if (!position) {
    detail::refuse("rank {} is not in the mesh {}, which has {}; ask Mesh::contains first",
                   environment->topology().rank, detail::describe_axes(shape.axes()),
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
  detail::ContextState& state = Access::state(context);
  const detail::SetupLock setting_up = state.rank().lock_setup();
  state.groups().world().bootstrap().agree(
      "making a mesh",
      fmt::format("axes {}\nranks [{}]", detail::describe_axes(axes), detail::join(options.ranks)));
  std::vector<int> ranks = checked_order(options.ranks, context.size());
  detail::MeshShape shape(axes, static_cast<int>(ranks.size()), !options.ranks.empty());
  MeshState mesh = make_state(state.rank().share(), nullptr, std::move(shape), std::move(ranks));
  state.groups().open_mesh(mesh);
  *this = handle_of(std::move(mesh));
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

int Mesh::neighbor(std::string_view axis, int steps, bool periodic) const {
  const MeshState& state = Access::state(*this);
  const std::int64_t length = size(axis);
  const std::int64_t own = coordinate(axis);
  const std::int64_t other = (((own + steps) % length) + length) % length;
  if (other != own + steps && !periodic) return kNobody;
  return state.ranks[state.own_position() +
                     ((other - own) * state.shape.stride(state.shape.index_of(axis)))];
}

Group Mesh::group(const AxisNames& axes) const {
  const MeshState& state = Access::state(*this);
  detail::GroupRegistry& registry = state.groups->registry;
  Group group = registry.group_of(state, axes).handle();
  if (axes.size() > 1) registry.remember_request(*state.groups, group.name());
  return group;
}

Mesh Mesh::submesh(const AxisNames& axes) const {
  const MeshState& state = Access::state(*this);
  std::vector<int> kept_ranks = state.ranks_along(axes);
  std::vector<Axis> kept_axes;
  kept_axes.reserve(axes.size());
  for (const std::string& axis : axes) kept_axes.push_back({.name = axis, .size = size(axis)});
  detail::MeshShape shape(std::move(kept_axes), static_cast<int>(kept_ranks.size()));
  return handle_of(
      make_state(state.environment, state.groups, std::move(shape), std::move(kept_ranks)));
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
  return handle_of(
      make_state(state.environment, state.groups, std::move(shape), std::move(kept_ranks)));
}

Mesh detail::mesh_of_one(const Mesh& beside, int rank) {
  const MeshState& state = Access::state(beside);
  state.environment->check_running();
  return handle_of(make_state(state.environment, state.groups->registry.groups_of_one(),
                              {{{"alone", 1}}, 1}, {rank}));
}

detail::Communicator& detail::group_along(const Mesh& mesh, const std::vector<std::string>& axes) {
  const MeshState& state = Access::state(mesh);
  GroupRegistry& registry = state.groups->registry;
  if (axes.empty()) {
    const Mesh alone = mesh_of_one(mesh, state.environment->topology().rank);
    return registry.group_of(Access::state(alone), {"alone"});
  }
  // Using the world group saves making another group of the same ranks.
  if (axes.size() > 1 && state.ranks_along(axes) == registry.world().members().ranks)
    return registry.world();
  return registry.group_of(state, axes);
}

std::shared_ptr<detail::Communicator> detail::union_group(const Mesh& first, const Mesh& second) {
  const MeshState& state = Access::state(first);
  state.environment->check_running();
  if (state.environment != Access::state(second).environment)
    refuse("the two tensors come from different contexts");
  if (!state.position && !Access::state(second).position) return nullptr;
  std::vector<int> ranks = first.ranks();
  ranks.insert(ranks.end(), second.ranks().begin(), second.ranks().end());
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  GroupRegistry& registry = state.groups->registry;
  if (std::ssize(ranks) == registry.world().members().size()) return registry.world().share();

  for (const Mesh* mesh : {&first, &second}) {
    if (mesh->size() != std::ssize(ranks)) continue;
    std::vector<std::string> axes;
    for (const Axis& axis : mesh->axes()) axes.push_back(axis.name);
    return group_along(*mesh, axes).share();
  }
  return registry.find_or_make_union(ranks);
}

}  // namespace meshard
