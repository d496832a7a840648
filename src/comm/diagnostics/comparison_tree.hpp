#pragma once

#include <algorithm>
#include <vector>

namespace meshard::detail {

/// The members with which one member of a group exchanges the signature of each GPU collective.
///
/// The first eight members send to each other, so a group of up to eight needs one hop. Each
/// further member has a parent, which has up to eight children. Signatures are merged on the way
/// up, and the result comes back down: 16,384 members need 9 hops.
///
/// A parent must forward messages while its application is busy elsewhere, which takes a thread
/// that may call MPI. Without one, a group of more than eight is a ring instead: each member only
/// compares its call with that of the member before it.
struct ComparisonTree {
  static constexpr int kFanOut = 8;

  enum class Role { top, child, ring };

  ComparisonTree(int member, int size, bool can_forward) {
    if (size > kFanOut && !can_forward) {
      role = Role::ring;
      targets = {(member + 1) % size};
      sources = {(member + size - 1) % size};
      return;
    }
    const int first_child = kFanOut * (member + 1);
    for (int child = first_child; child < std::min(first_child + kFanOut, size); ++child) {
      children.push_back(child);
    }
    if (member >= kFanOut) {
      role = Role::child;
      targets = {(member / kFanOut) - 1};
    }
    for (int other = 0; role == Role::top && other < std::min(kFanOut, size); ++other) {
      if (other != member) targets.push_back(other);
    }
    sources = targets;
  }

  Role role = Role::top;
  std::vector<int> children;  ///< They send to this member first, and get the result from it last.
  std::vector<int> targets;   ///< They get the signatures of this member and its descendants.
  std::vector<int> sources;   ///< They send the signatures of the other members.
};

}  // namespace meshard::detail
