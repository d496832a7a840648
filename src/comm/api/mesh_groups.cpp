// How the registry keeps a mesh's groups consistent across ranks that drop the mesh at different
// times.

#include <algorithm>
#include <set>

#include "comm/api/group_registry.hpp"
#include "core/arithmetic.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingAMesh = "making a mesh";

std::vector<std::string> axes_in(std::string_view group_name) {
  const std::vector<std::string_view> pieces = split(group_name, '+');
  return {pieces.begin(), pieces.end()};
}

/// Collective. The names that any rank has.
std::set<std::string> union_of(const std::set<std::string>& own, Bootstrap& setup) {
  const auto names_in = [](const std::string& list) {
    const std::vector<std::string_view> pieces = split(list, ',');
    std::set<std::string> names(pieces.begin(), pieces.end());
    names.erase("");
    return names;
  };
  return names_in(setup.all_reduce(kMakingAMesh, "names", join(own, ","),
                                   [&](std::string& left, std::string_view right) {
                                     left = join(names_in(left + "," + std::string(right)), ",");
                                   }));
}

}  // namespace

MeshGroups::~MeshGroups() { registry.forget(*this); }

void GroupRegistry::forget(const MeshGroups& mesh) {
  const std::lock_guard lock(mutex_);
  const auto found = meshes_.find(mesh.identity);
  if (found != meshes_.end() && found->second.expired()) meshes_.erase(found);
}

std::shared_ptr<MeshGroups> GroupRegistry::find_mesh(const std::string& identity) {
  std::unique_lock lock(mutex_);
  const auto found = meshes_.find(identity);
  std::shared_ptr<MeshGroups> mesh = found != meshes_.end() ? found->second.lock() : nullptr;
  const bool was_dropped = mesh && mesh.use_count() == 2 && std::ranges::count(recent_, mesh) > 0;
  lock.unlock();
  if (!was_dropped) return mesh;
  // A mesh that comes out of the cache must behave as a new one.
  for (const auto& [name, group] : mesh->by_name) {
    if (group->failure() != nullptr) return nullptr;
    group->scope()->timeout = rank_.settings().timeout;
  }
  return mesh;
}

std::vector<std::string> GroupRegistry::group_names(const MeshGroups& mesh) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  names.reserve(mesh.by_name.size());
  for (const auto& [name, group] : mesh.by_name) names.push_back(name);
  return names;
}

void GroupRegistry::remember_request(const MeshGroups& mesh, const std::string& name) {
  const std::lock_guard lock(mutex_);
  requested_[mesh.axes].insert(name);
}

std::set<std::string> GroupRegistry::missing_requests(const MeshGroups& mesh) const {
  const std::lock_guard lock(mutex_);
  const auto found = requested_.find(mesh.axes);
  std::set<std::string> names = found != requested_.end() ? found->second : std::set<std::string>();
  std::erase_if(names, [&](const std::string& name) { return mesh.by_name.contains(name); });
  return names;
}

void GroupRegistry::open_mesh(MeshState& mesh) {
  const std::string identity =
      fmt::format("{} {}", describe_axes(mesh.shape.axes()), fingerprint(join(mesh.ranks)));
  mesh.groups = mesh.position ? find_mesh(identity) : nullptr;
  const bool has = mesh.groups != nullptr;
  const bool lacks = mesh.position && !has;
  if (!has) mesh.groups = std::make_shared<MeshGroups>(rank_.share(), *this, identity);
  if (!has) mesh.groups->axes = describe_axes(mesh.shape.axes());
  mesh.groups->generation = ++meshes_made_;
  if (lacks) {
    const std::lock_guard lock(mutex_);
    meshes_[identity] = mesh.groups;
  }

  const std::set<std::string> own_requests =
      mesh.position ? missing_requests(*mesh.groups) : std::set<std::string>();
  const std::vector<std::uint64_t> counts = world().bootstrap().all_reduce_sum(
      kMakingAMesh, {has ? 1U : 0U, lacks ? 1U : 0U, own_requests.size()});
  if (counts[0] > 0 && counts[1] > 0) restore_groups(mesh);

  // These groups are made now, while all ranks are here, so that asking for one later is local.
  std::vector<std::string> names;
  if (counts[1] > 0) {
    for (const Axis& axis : mesh.shape.axes()) names.push_back(axis.name);
  }
  if (counts[2] > 0)
    std::ranges::copy(union_of(own_requests, world().bootstrap()), std::back_inserter(names));
  for (const std::string& name : names) {
    world().bootstrap().all_parts_or_none(kMakingAMesh, [&] {
      if (mesh.position) group_of(mesh, axes_in(name));
    });
  }
  if (mesh.position) keep_recent(mesh.groups);
  if (GpuContext* gpu = rank_.gpu()) gpu->free_unused_communicators(world().bootstrap());
}

// Some ranks still have the mesh's groups, and others have dropped them. Each group that only some
// of its members have is made again now, so that asking for it stays local on all of them.
void GroupRegistry::restore_groups(const MeshState& mesh) {
  const std::vector<std::string> names_by_rank =
      world().bootstrap().all_gather_texts(kMakingAMesh, join(group_names(*mesh.groups), ","));
  if (!mesh.position) return;
  std::map<std::string_view, std::set<int>> holders_by_name;
  for (const int rank : mesh.ranks) {
    for (const std::string_view name : split(names_by_rank[rank], ',')) {
      if (!name.empty()) holders_by_name[name].insert(rank);
    }
  }
  for (const auto& [name, holders] : holders_by_name) {
    const std::vector<std::string> axes = axes_in(name);
    const std::vector<int> members = mesh.ranks_along(axes);
    const auto members_with_group =
        std::ranges::count_if(members, [&all = holders](int rank) { return all.contains(rank); });
    if (members_with_group > 0 && members_with_group < std::ssize(members))
      connect_mesh_group(mesh, axes);
  }
}

GroupState& GroupRegistry::group_of(const MeshState& mesh, const std::vector<std::string>& axes) {
  rank_.check_running();
  // This refuses an axis that a sub-mesh lacks, although the parent mesh has its group.
  static_cast<void>(mesh.shape.slice(mesh.own_position(), axes));
  {
    const std::lock_guard lock(mutex_);
    const auto found = mesh.groups->by_name.find(join(axes, "+"));
    if (found != mesh.groups->by_name.end()) return *found->second;
  }
  return connect_mesh_group(mesh, axes);
}

GroupState& GroupRegistry::connect_mesh_group(const MeshState& mesh,
                                              const std::vector<std::string>& axes) {
  const SetupLock setting_up = rank_.lock_setup();
  MeshGroups& groups = *mesh.groups;
  const std::string name = join(axes, "+");
  // Only the holder of the set-up lock changes the map, so it may read it without the mutex.
  const auto found = groups.by_name.find(name);
  GroupState* const kept = found != groups.by_name.end() ? found->second.get() : nullptr;
  std::shared_ptr connection =
      factory_.connect({.name = name,
                        .ranks = mesh.ranks_along(axes),
                        .timeout = kept != nullptr ? kept->timeout() : rank_.settings().timeout,
                        .family = mix(fingerprint(groups.identity + name), groups.generation) | 1});
  if (kept != nullptr) {
    kept->reconnect(std::move(connection));
    return *kept;
  }
  auto made = std::make_unique<GroupState>(rank_.share(), *this, std::move(connection));
  made->set_owner(mesh.groups);
  const std::lock_guard lock(mutex_);
  groups_.emplace(made.get(), std::shared_ptr<GroupState>(mesh.groups, made.get()));
  return *groups.by_name.emplace(name, std::move(made)).first->second;
}

}  // namespace meshard::detail
