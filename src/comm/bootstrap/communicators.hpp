#pragma once

#include <mpi.h>

#include <vector>

#include "comm/bootstrap/wait_policy.hpp"

// Making MPI communicators. MPI's calls for that block without a deadline, so each follows a
// barrier that has a deadline.

namespace meshard::detail {

/// Refuses a communicator that cannot carry a context, or an MPI that is not running.
void check_usable(MPI_Comm comm);

/// The list 0, 1, ..., size - 1.
std::vector<int> all_ranks(MPI_Comm comm);

/// The value of MPI_TAG_UB.
int highest_tag();

/// Collective. The copy has the error handler MPI_ERRORS_RETURN.
MPI_Comm duplicate(MPI_Comm comm, const WaitPolicy& waits);

/// Collective over `ranks` alone. It blocks inside MPI, so call Bootstrap::guard first.
MPI_Comm make_communicator(MPI_Comm parent, const std::vector<int>& ranks);

}  // namespace meshard::detail
