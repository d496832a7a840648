#pragma once

#include <map>
#include <string>

#include "core/bytes.hpp"
#include "meshard/group.hpp"

// How the ranks of a save or load tell each other what they hold, in a number of messages that
// grows with the logarithm of the number of ranks. All metadata therefore goes through Bootstrap:
// a long collective of the group would send to every node.

namespace meshard::detail {

/// By rank of the group.
using MetadataByRank = std::map<int, std::string>;

/// Collective. Returns each distinct text once, under the first rank that gave it.
MetadataByRank all_gather_distinct(const Group& group, const std::string& metadata);

/// Collective. Takes a text for each receiver, and returns the texts for this rank by sender.
MetadataByRank all_to_all_metadata(const Group& group, const MetadataByRank& outgoing);

}  // namespace meshard::detail
