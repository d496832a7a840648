#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/algorithms/host/host_context.hpp"
#include "comm/api/group_connection.hpp"
#include "comm/api/rank_state.hpp"

namespace meshard::detail {

/// Connects the ranks of a new group, without involving the context's other ranks. `connect` takes
/// the context's set-up lock, so one thread at a time may use it.
class GroupFactory {
 public:
  struct Description {
    std::string name;
    std::vector<int> ranks;  ///< This rank is among them.
    Seconds timeout;
    /// Equal for groups that a hang report should treat as one, such as all groups along one mesh
    /// axis. 0 for a group that has no such siblings.
    std::uint64_t family = 0;
    /// The serial number of an existing group that can be used instead, if all members still have
    /// it. 0 if this rank has none.
    std::uint64_t reusable = 0;
  };

  /// Collective over the context.
  GroupFactory(RankState& rank, std::shared_ptr<Endpoint> endpoint, std::shared_ptr<TagRanges> tags,
               Bootstrap& everyone)
      : rank_(rank),
        endpoint_(std::move(endpoint)),
        tags_(std::move(tags)),
        host_(rank.services(), everyone) {}

  /// Collective over the group's ranks. Returns null if all of them gave the same `reusable` group.
  std::shared_ptr<GroupConnection> connect(Description group);

  [[nodiscard]] HostContext& host() { return host_; }
  [[nodiscard]] const Endpoint& endpoint() const { return *endpoint_; }

 private:
  std::optional<std::uint64_t> agree_on_group(const Members& members, const Description& group);
  std::uint64_t agree_on_serial(Bootstrap& bootstrap, const Members& members) const;

  RankState& rank_;
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<TagRanges> tags_;
  HostContext host_;
  /// After an attempt to make a group has failed in mid-vote, its stray messages could be mistaken
  /// for those of the next attempt. So all later attempts throw this error.
  std::optional<Error> failure_;
};

}  // namespace meshard::detail
