#include "comm/transports/shm/flag_tree.hpp"

#include <map>
#include <numeric>

namespace meshard::detail {

struct FlagTree::Subtree {
  Child top;
  int first_member;
  bool has_self;
};

/// Builds the whole tree from the bottom, and keeps the branches above one member.
class FlagTree::Builder {
 public:
  Builder(std::span<const Place> places, std::span<const Memory> memory, int self)
      : places_(places), memory_(memory), self_(self) {}

  /// The members are in one place at all levels before `level`.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as a Place has levels.
  Subtree subtree_of(const std::vector<int>& members, std::size_t level) {
    std::vector<Subtree> parts;
    if (members.size() <= kMostChildren || level == Place::kLevels.size()) {
      for (const int member : members)
        parts.push_back({{memory_[member].lines, nullptr}, member, member == self_});
    } else {
      std::map<int, std::vector<int>> by_place;
      for (const int member : members)
        by_place[places_[member].*Place::kLevels[level]].push_back(member);
      for (const auto& [place, some] : by_place) parts.push_back(subtree_of(some, level + 1));
    }
    while (parts.size() > 1) parts = join_evenly(parts);
    return parts[0];
  }

  std::vector<Branch> path;

 private:
  std::vector<Subtree> join_evenly(std::span<const Subtree> parts) {
    std::vector<Subtree> joined;
    for (std::size_t left = ceil_div(parts.size(), kMostChildren); left > 0; --left) {
      const std::size_t count = parts.size() / left;
      joined.push_back(join(parts.first(count)));
      parts = parts.subspan(count);
    }
    return joined;
  }

  // A member starts the second child of at most one branch, so that branch can lie with it.
  Subtree join(std::span<const Subtree> parts) {
    Branch branch{.meetings = memory_[parts[1].first_member].meetings, .children = {}};
    Subtree joined{{nullptr, branch.meetings}, parts[0].first_member, false};
    for (const Subtree& part : parts) {
      branch.children.push_back(part.top);
      joined.has_self = joined.has_self || part.has_self;
    }
    if (joined.has_self) path.push_back(std::move(branch));
    return joined;
  }

  std::span<const Place> places_;
  std::span<const Memory> memory_;
  int self_;
};

FlagTree::FlagTree(std::span<const Place> places, std::span<const Memory> memory, int self) {
  std::vector<int> all(places.size());
  std::iota(all.begin(), all.end(), 0);
  Builder builder(places, memory, self);
  builder.subtree_of(all, 0);
  path_ = std::move(builder.path);
}

bool FlagTree::arrive(std::uint64_t round) {
  const auto header_of = [&](const Child& child) -> const MessageHeader& {
    return child.lines != nullptr ? FlagLine::in(*child.lines, round).header
                                  : meeting(child.meetings, round).summary;
  };
  for (const Branch& branch : path_) {
    Meeting& here = meeting(branch.meetings, round);
    // Release passes on all that this member has written or acquired. Acquire gives the last
    // arrival the same from all earlier ones.
    const std::uint64_t arrivals =
        std::atomic_ref(here.arrivals).fetch_add(1, std::memory_order_acq_rel) + 1;
    if (arrivals % branch.children.size() != 0) return false;
    MessageHeader summary{.signature = header_of(branch.children[0]).signature};
    for (const Child& child : branch.children) {
      const MessageHeader& header = header_of(child);
      summary.form |= header.form;
      if (!header.signature.matches(summary.signature)) summary.form |= MessageHeader::kDiffers;
    }
    publish(summary, here.summary, round);
  }
  return true;
}

}  // namespace meshard::detail
