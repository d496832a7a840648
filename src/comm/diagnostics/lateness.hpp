#pragma once

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/diagnostics/counters.hpp"

namespace meshard::detail {

/// Collective. Counts how often each member was the last to arrive at the group's recent calls. The
/// member that waited least in a call is taken to be the last.
Lateness find_lateness(const GroupCounters& counters, Bootstrap& members, int self, int size);

}  // namespace meshard::detail
