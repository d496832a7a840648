#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "capi/boundary.hpp"
#include "meshard/c/group.h"
#include "meshard/group.hpp"

namespace meshard::capi {
class GroupHandles;
}  // namespace meshard::capi

struct meshard_group {
  meshard::Group group;                ///< Empty once the context and its meshes are destroyed.
  meshard::capi::GroupHandles* table;  ///< Null from then on.
  std::string name;                    ///< A copy, so that it lasts as long as the handle.
  std::uint64_t references = 0;
};

namespace meshard::capi {

/// The handles of a context's groups: one for each group, with a count of references. The context
/// and its meshes share the table. Any thread may use it.
class GroupHandles {
 public:
  GroupHandles() = default;
  GroupHandles(const GroupHandles&) = delete;
  GroupHandles& operator=(const GroupHandles&) = delete;

  /// Empties the handles that still have references, but does not free them. Using one is then an
  /// error instead of a crash, and it can still be released.
  ~GroupHandles();

  /// The group's handle, with one more reference. Null for an empty group.
  const meshard_group* acquire(const Group& group);

  /// Frees the handle with its last reference.
  static void release(const meshard_group* handle);

 private:
  std::unordered_map<const detail::Communicator*, meshard_group*> by_group_;
};

inline const Group& group_of(const meshard_group* group) {
  if (!NEEDED(group)->group)
    detail::fail(ErrorCode::misuse, "the group's context has been destroyed");
  return group->group;
}

}  // namespace meshard::capi
