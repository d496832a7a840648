#include "comm/api/mesh_groups.hpp"

#include <algorithm>

#include "comm/api/mesh_state.hpp"
#include "core/access.hpp"
#include "core/text.hpp"

namespace meshard::detail {

Mesh mesh_of_one(const Mesh& beside, int rank) {
  const std::shared_ptr<Runtime>& runtime = Access::state(beside).runtime;
  const bool is_own = rank == runtime->topology().rank;
  return Access::make<Mesh>(std::make_shared<const MeshState>(
      MeshState{.runtime = runtime,
                .identity = "one rank",
                .shape = {{{"alone", 1}}, 1},
                .ranks = {rank},
                .position = is_own ? std::optional(0) : std::nullopt}));
}

GroupState& group_along(const Mesh& mesh, const std::vector<std::string>& axes) {
  const MeshState& state = Access::state(mesh);
  if (axes.empty()) {
    const Group alone = mesh_of_one(mesh, state.runtime->topology().rank).group("alone");
    return Access::state(alone);
  }
  GroupState& world = state.runtime->world();
  if (axes.size() > 1 && state.ranks_along(axes) == world.members().ranks) return world;
  const Group group = mesh.group(axes);
  return Access::state(group);
}

GroupState* union_group(const Mesh& first, const Mesh& second) {
  Runtime& runtime = *Access::state(first).runtime;
  runtime.check_running();
  if (&runtime != Access::state(second).runtime.get()) {
    refuse("the two tensors come from different contexts");
  }
  if (!Access::state(first).position && !Access::state(second).position) return nullptr;
  std::vector<int> ranks = first.ranks();
  ranks.insert(ranks.end(), second.ranks().begin(), second.ranks().end());
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  if (std::ssize(ranks) == runtime.world().members().size()) return &runtime.world();

  for (const Mesh* mesh : {&first, &second}) {
    if (mesh->size() != std::ssize(ranks)) continue;
    std::vector<std::string> axes;
    for (const Axis& axis : mesh->axes()) axes.push_back(axis.name);
    return &group_along(*mesh, axes);
  }
  const std::string identity = fmt::format("ranks {}", fingerprint(join(ranks)));
  return &runtime.group(identity, "two meshes", std::move(ranks));
}

}  // namespace meshard::detail
