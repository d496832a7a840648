#pragma once

#include <mpi.h>

#include <vector>

#include "comm/bootstrap/wait_policy.hpp"

// Making MPI communicators. MPI's own calls for that have no deadline, so each follows a barrier
// that has one.

namespace meshard::detail {

/// Refuses a communicator that cannot carry a context, or an MPI that is not running.
void check_usable(MPI_Comm comm);

/// 0, 1, 2, ...
std::vector<int> all_ranks(MPI_Comm comm);

int highest_tag();

/// Collective. Errors on the copy are returned, and do not abort.
MPI_Comm duplicate(MPI_Comm comm, const WaitPolicy& waits);

/// Collective over `ranks` alone. It blocks inside MPI, so call Bootstrap::guard first.
MPI_Comm make_communicator(MPI_Comm parent, const std::vector<int>& ranks);

}  // namespace meshard::detail
