#pragma once

#include <map>
#include <string>

#include "core/bytes.hpp"
#include "meshard/group.hpp"

// How the ranks of a save or load tell each other what they hold.

namespace meshard::detail {

/// By rank of the group.
using Notes = std::map<int, std::string>;

/// Collective. Each different note once, from the first rank that has it.
Notes gather_distinct(const Group& group, const std::string& note);

/// Collective. Takes notes by receiver, and returns those for this rank by sender.
Notes swap_notes(const Group& group, const Notes& outgoing);

}  // namespace meshard::detail
