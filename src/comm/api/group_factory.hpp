#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/algorithms/host/host_context.hpp"
#include "comm/api/group_connection.hpp"
#include "comm/api/rank_state.hpp"

namespace meshard::detail {

/// Connects the ranks of a new group, without the context's other ranks.
class GroupFactory {
 public:
  struct Description {
    std::string name;
    std::vector<int> ranks;  ///< This rank is among them.
    Seconds timeout;
    /// Equal for groups whose hang reports should fold, such as those along one axis. 0 for no
    /// other group.
    std::uint64_t family = 0;
    /// The serial number of a group that would do as well, if all members still have it.
    std::uint64_t reusable = 0;
  };

  /// Collective over the context.
  GroupFactory(RankState& rank, std::shared_ptr<Endpoint> endpoint, std::shared_ptr<TagRanges> tags,
               Bootstrap& everyone)
      : rank_(rank),
        endpoint_(std::move(endpoint)),
        tags_(std::move(tags)),
        host_(rank.services(), everyone) {}

  /// Collective over the group's ranks. Null if all have named the same reusable group.
  std::shared_ptr<GroupConnection> connect(Description group);

  [[nodiscard]] HostContext& host() { return host_; }
  [[nodiscard]] const Endpoint& endpoint() const { return *endpoint_; }

 private:
  std::optional<std::uint64_t> meet(const Members& members, const Description& group);
  std::uint64_t agree_on_serial(Bootstrap& meeting, const Members& members) const;

  RankState& rank_;
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<TagRanges> tags_;
  HostContext host_;
  /// Once ranks have given up on making a group, its messages could be taken for those of the next.
  std::optional<Error> failure_;
};

}  // namespace meshard::detail
