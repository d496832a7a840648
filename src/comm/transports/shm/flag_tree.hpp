#pragma once

#include <span>
#include <vector>

#include "comm/descriptors/topology.hpp"
#include "comm/transports/shm/flag_line.hpp"

namespace meshard::detail {

/// A combining tree, through which the members of a large node learn that all have posted a round.
///
/// A member that posts counts itself in at its branch. The last to arrive there compares its
/// siblings' headers, writes their summary, and goes on to the branch above. The last at the top
/// publishes the summary of all, which is the one flag that everybody polls. So no member ever
/// waits in order to forward, and a member may leave a call as soon as it has posted.
///
/// Members that share a cache, a NUMA domain or a package meet in the lowest branches. One thread
/// at a time may use the tree. tests/models/flag_tree.pml checks the protocol.
class FlagTree {
 public:
  static constexpr std::size_t kMostChildren = 8;

  /// A branch's state for one round.
  struct Meeting {
    /// Never reset: the arrival that makes it a multiple of the children's number is the last.
    alignas(kApart) std::uint64_t arrivals;
    /// The first child's signature, and the forms of all children together.
    alignas(kApart) MessageHeader summary;
  };
  using Meetings = std::array<Meeting, FlagLine::kInARing>;

  /// A member's memory. Each branch lies with one member below it, and no member holds two.
  struct Memory {
    FlagLine::Ring* lines;
    Meetings* meetings;
  };

  /// Both lists have an entry for each member on the node, of which there are at least two.
  FlagTree(std::span<const Place> places, std::span<const Memory> memory, int self);

  /// Call this after publishing the round's FlagLine. Returns whether this member was the last of
  /// all.
  bool arrive(std::uint64_t round);

  /// Null until all members have posted the round.
  [[nodiscard]] const MessageHeader* summary_of(std::uint64_t round) const {
    MessageHeader& summary = meeting(path_.back().meetings, round).summary;
    return is_published(summary, round) ? &summary : nullptr;
  }

 private:
  /// A member, or a branch. The other pointer is null.
  using Child = Memory;

  struct Branch {
    Meetings* meetings;
    std::vector<Child> children;
  };

  struct Subtree;
  class Builder;

  static Meeting& meeting(Meetings* meetings, std::uint64_t round) {
    return (*meetings)[round % meetings->size()];
  }

  std::vector<Branch> path_;  ///< From this member up to the top.
};

}  // namespace meshard::detail
