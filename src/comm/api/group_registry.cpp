#include "comm/api/group_registry.hpp"

#include <algorithm>

#include "comm/bootstrap/communicators.hpp"

namespace meshard::detail {

void GroupRegistry::make_world() {
  groups_of_one_ = std::make_shared<MeshGroups>(rank_.share(), *this, "one rank");
  world_ = make_group("world", all_ranks(factory_.endpoint().comm(Endpoint::Plane::data)),
                      rank_.settings().timeout);
}

GroupState& GroupRegistry::world() const {
  if (!world_) rank_.check_running();
  return *world_;
}

std::shared_ptr<GroupState> GroupRegistry::adopt(std::shared_ptr<GroupConnection> connection) {
  auto group = std::make_shared<GroupState>(rank_.share(), *this, std::move(connection));
  group->set_owner(group);
  const std::lock_guard lock(mutex_);
  groups_.emplace(group.get(), group);
  return group;
}

std::shared_ptr<GroupState> GroupRegistry::make_group(std::string name, std::vector<int> ranks,
                                                      Seconds timeout) {
  return adopt(
      factory_.connect({.name = std::move(name), .ranks = std::move(ranks), .timeout = timeout}));
}

std::shared_ptr<GroupState> GroupRegistry::find_or_make_union(const std::vector<int>& ranks) {
  const SetupLock setting_up = rank_.lock_setup();
  std::erase_if(unions_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<GroupState> group = unions_[ranks].lock();
  const std::uint64_t reusable = group && group->failure() == nullptr ? group->serial() : 0;
  if (std::shared_ptr made = factory_.connect({.name = "two meshes",
                                               .ranks = ranks,
                                               .timeout = rank_.settings().timeout,
                                               .reusable = reusable})) {
    unions_[ranks] = group = adopt(std::move(made));
    if (GpuContext* gpu = rank_.gpu()) gpu->free_unused_communicators(group->bootstrap());
  }
  keep_recent(group);
  return group;
}

void GroupRegistry::keep_recent(std::shared_ptr<void> owner) {
  std::shared_ptr<void> evicted;
  const std::lock_guard lock(mutex_);
  std::erase(recent_, owner);
  recent_.push_back(std::move(owner));
  if (recent_.size() <= kRecentKept) return;
  evicted = std::move(recent_.front());
  recent_.pop_front();
}

std::vector<std::shared_ptr<GroupState>> GroupRegistry::live_groups(bool cached) const {
  std::vector<std::shared_ptr<GroupState>> live;
  {
    const std::lock_guard lock(mutex_);
    std::vector<std::weak_ptr<GroupState>> chosen;
    for (const auto& [group, handle] : groups_) {
      const auto is_same = [&owner = handle](const std::shared_ptr<void>& recent) {
        return !recent.owner_before(owner) && !owner.owner_before(recent);
      };
      if (cached || handle.use_count() > 1 || std::ranges::none_of(recent_, is_same))
        chosen.push_back(handle);
    }
    // Lock the handles only now. The groups of a mesh share one reference count, so locking one
    // would change the use_count that the loop above reads for the next.
    for (const std::weak_ptr<GroupState>& handle : chosen) {
      if (std::shared_ptr group = handle.lock()) live.push_back(std::move(group));
    }
  }
  std::ranges::sort(live, {}, &GroupState::serial);
  return live;
}

void GroupRegistry::disconnect_all() {
  rank_.ledger().close();
  for (const std::shared_ptr<GroupState>& group : live_groups(/*cached=*/true)) group->disconnect();
  factory_.host().heap->close();
  factory_.host().scratch.reset();
  std::deque<std::shared_ptr<void>> evicted;
  const std::lock_guard lock(mutex_);
  evicted.swap(recent_);
}

void GroupRegistry::drop_groups() {
  world_.reset();
  groups_of_one_.reset();
}

void GroupRegistry::forget(const GroupState& group) {
  const std::lock_guard lock(mutex_);
  groups_.erase(&group);
}

}  // namespace meshard::detail
