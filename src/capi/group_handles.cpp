#include "capi/group_handles.hpp"

#include <memory>
#include <mutex>

#include "core/access.hpp"

namespace meshard::capi {
namespace {

/// Owns the handles of all contexts, because a handle may outlive its table.
struct HandleStore {
  std::mutex mutex;  ///< Also guards all tables and counts of references.
  std::unordered_map<const meshard_group*, std::unique_ptr<meshard_group>> handles;
};

HandleStore& handle_store() {
  // Never destroyed, so that a program may still use its groups in an atexit function.
  static auto& store = *new HandleStore;
  return store;
}

const detail::Communicator* identity_of(const Group& group) {
  return detail::Access::pointer(group).get();
}

}  // namespace

GroupHandles::~GroupHandles() {
  std::unique_lock lock(handle_store().mutex);
  while (!by_group_.empty()) {
    meshard_group* const handle = by_group_.extract(by_group_.begin()).mapped();
    handle->table = nullptr;
    Group dropped = std::exchange(handle->group, {});
    // Dropping a group takes the library's locks, whose holders may be waiting for this one.
    lock.unlock();
    dropped = {};
    lock.lock();
  }
}

const meshard_group* GroupHandles::acquire(const Group& group) {
  if (!group) return nullptr;
  HandleStore& store = handle_store();
  const std::lock_guard lock(store.mutex);
  auto known = by_group_.find(identity_of(group));
  if (known == by_group_.end()) {
    auto made = std::make_unique<meshard_group>(meshard_group{group, this, group.name()});
    const auto stored = store.handles.try_emplace(made.get()).first;
    stored->second = std::move(made);
    known = by_group_.emplace(identity_of(group), stored->second.get()).first;
  }
  ++known->second->references;
  return known->second;
}

void GroupHandles::release(const meshard_group* handle) {
  // Declared before the lock, so that the group is dropped outside it.
  std::unique_ptr<meshard_group> dropped;
  HandleStore& store = handle_store();
  const std::lock_guard lock(store.mutex);
  const auto found = store.handles.find(handle);
  if (found == store.handles.end() || --found->second->references > 0) return;
  dropped = std::move(found->second);
  store.handles.erase(found);
  if (dropped->table != nullptr) dropped->table->by_group_.erase(identity_of(dropped->group));
}

}  // namespace meshard::capi
