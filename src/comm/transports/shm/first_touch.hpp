#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Spreads a block that all members of a node read over their NUMA domains. Calls body(offset,
/// bytes) for each stripe whose pages this member should allocate.
///
/// The domains take the stripes in turn. So the ranks that read one tensor at the same time load
/// all memory controllers alike, which a part for each rank would not do. Linux puts a page where
/// it is first touched, so this also works in containers that forbid mbind.
template <class Body>
void for_each_own_stripe(const Members& members, std::size_t block_bytes, const Body& body) {
  constexpr std::size_t kStripeBytes = std::size_t{256} * 1024;
  const std::vector<std::vector<int>> domains = members.domains();
  for (std::size_t stripe = 0; stripe * kStripeBytes < block_bytes; ++stripe) {
    const std::vector<int>& domain = domains[stripe % domains.size()];
    if (domain[stripe / domains.size() % domain.size()] != members.local_index) continue;
    body(stripe * kStripeBytes, std::min(kStripeBytes, block_bytes - (stripe * kStripeBytes)));
  }
}

}  // namespace meshard::detail
