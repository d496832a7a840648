#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "comm/api/group_factory.hpp"
#include "comm/api/group_state.hpp"
#include "comm/api/mesh_state.hpp"

namespace meshard::detail {

/// The groups of one mesh, which equal meshes and their sub-meshes share. A handle to any of these
/// groups keeps all of them alive. Otherwise a rank could drop one group, and would have to make it
/// again while its peers still have it.
struct MeshGroups {
  MeshGroups(std::shared_ptr<RankState> context, GroupRegistry& of_context,
             std::string mesh_identity)
      : rank(std::move(context)), registry(of_context), identity(std::move(mesh_identity)) {}
  MeshGroups(const MeshGroups&) = delete;
  MeshGroups& operator=(const MeshGroups&) = delete;
  ~MeshGroups();

  std::shared_ptr<RankState> rank;  ///< Keeps the context alive.
  GroupRegistry& registry;
  std::string identity;
  std::string axes;  ///< Their names and sizes.
  /// Which call of the Mesh constructor last opened these groups. All ranks count those calls
  /// alike.
  std::uint64_t generation = 0;
  /// By their axes, as in "dp+tp". Guarded by the registry's mutex.
  std::map<std::string, std::unique_ptr<GroupState>> by_name;
};

/// Makes a context's groups, and finds those that are alive. Handles own the groups. The registry
/// itself keeps only the world and a cache of the latest few meshes and union groups, so that a
/// loop which makes and drops a mesh does not connect it each time.
///
/// Any thread may look a group up or drop one. Making one needs the set-up lock.
class GroupRegistry {
 public:
  /// Collective over the context.
  GroupRegistry(RankState& rank, std::shared_ptr<Endpoint> endpoint,
                std::shared_ptr<TagRanges> tags, Bootstrap& everyone)
      : rank_(rank), factory_(rank, std::move(endpoint), std::move(tags), everyone) {}

  /// Collective over the context.
  void make_world();
  [[nodiscard]] GroupState& world() const;

  /// Collective over `ranks`. Always a new group.
  std::shared_ptr<GroupState> make_group(std::string name, std::vector<int> ranks, Seconds timeout);

  /// Collective over `ranks`. The union group of two meshes: the one made last for these ranks if
  /// all of them still have it, and otherwise a new one.
  std::shared_ptr<GroupState> find_or_make_union(const std::vector<int>& ranks);

  /// Collective over the context. Sets the mesh's `groups`, and makes the group of each axis.
  void open_mesh(MeshState& mesh);

  /// Local if the mesh has the group already, and otherwise collective over the group.
  GroupState& group_of(const MeshState& mesh, const std::vector<std::string>& axes);

  /// The application has asked for this group of several axes. Only its first request may be
  /// collective, so from now on, each mesh with these axes gets the group in its constructor.
  void remember_request(const MeshGroups& mesh, const std::string& name);

  /// The groups that all single-rank meshes from `mesh_of_one` share.
  [[nodiscard]] const std::shared_ptr<MeshGroups>& groups_of_one() const { return groups_of_one_; }

  /// Oldest first. If `cached` is false, groups that only the registry's cache keeps alive are left
  /// out.
  [[nodiscard]] std::vector<std::shared_ptr<GroupState>> live_groups(bool cached) const;

  [[nodiscard]] GroupFactory& factory() { return factory_; }

  /// At the context's end. Frees the resources of all groups, also of those that still have
  /// handles.
  void disconnect_all();
  /// Drops the registry's own groups. They keep the context alive, which would be a reference
  /// cycle.
  void drop_groups();

  // Called by the destructors of GroupState and MeshGroups.
  void forget(const GroupState& group);
  void forget(const MeshGroups& mesh);

 private:
  static constexpr std::size_t kRecentKept = 4;

  std::shared_ptr<GroupState> adopt(std::shared_ptr<GroupConnection> connection);
  void keep_recent(std::shared_ptr<void> owner);

  // mesh_groups.cpp
  std::shared_ptr<MeshGroups> find_mesh(const std::string& identity);
  [[nodiscard]] std::vector<std::string> group_names(const MeshGroups& mesh) const;
  [[nodiscard]] std::set<std::string> missing_requests(const MeshGroups& mesh) const;
  void restore_groups(const MeshState& mesh);
  GroupState& connect_mesh_group(const MeshState& mesh, const std::vector<std::string>& axes);

  RankState& rank_;
  GroupFactory factory_;
  std::uint64_t meshes_made_ = 0;
  std::shared_ptr<GroupState> world_;
  std::shared_ptr<MeshGroups> groups_of_one_;
  std::map<std::vector<int>, std::weak_ptr<GroupState>> unions_;  ///< By their ranks.

  /// Never drop a last handle under this lock: the destructors call `forget`, which takes it.
  mutable std::mutex mutex_;
  std::map<const GroupState*, std::weak_ptr<GroupState>> groups_;
  std::map<std::string, std::weak_ptr<MeshGroups>> meshes_;  ///< By identity.
  /// By a mesh's axes and not by its ranks, so that meshes over changing ranks add nothing.
  std::map<std::string, std::set<std::string>> requested_;

  /// The cache: MeshGroups and union groups, oldest first.
  std::deque<std::shared_ptr<void>> recent_;
};

}  // namespace meshard::detail
