#pragma once

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/diagnostics/counters.hpp"

namespace meshard::detail {

/// Collective. The member that waited least in a call is the one that came last to it.
Lateness find_lateness(const GroupCounters& counters, Bootstrap& members, int self, int size);

}  // namespace meshard::detail
