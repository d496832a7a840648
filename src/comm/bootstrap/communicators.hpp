#pragma once

#include <mpi.h>

#include <string_view>
#include <vector>

#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/setup_wait.hpp"

// Making communicators, without the waits of unbounded length that MPI's own calls have.

namespace meshard::detail {

/// Refuses a communicator that no context can stand on, or an MPI that is not running.
void check_usable(MPI_Comm comm);

/// 0, 1, 2, ...
std::vector<int> all_ranks(MPI_Comm comm);

/// Returns once all ranks are sure to enter the blocking MPI call that follows.
void guard(MPI_Comm comm, const Waiter& waiter, std::string_view what);

MPI_Comm duplicate(MPI_Comm comm, const Waiter& waiter);

/// Collective over the members only. `key` tells their groups apart.
MPI_Comm make_communicator(MPI_Comm parent, const Members& members, std::string_view key,
                           const Waiter& waiter);

/// Collective over a group's communicator, and guarded by the caller.
MPI_Comm split_by_node(MPI_Comm comm, const Members& members);

}  // namespace meshard::detail
