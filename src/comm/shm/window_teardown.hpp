#pragma once

#include <mpi.h>

#include <cstdint>

// Freeing MPI windows, which is collective: at once, or for a failed context in MPI_Finalize.
//
// Open MPI would free the remaining windows there by itself, but in the order of a table whose
// places it reuses. That order can differ between ranks, which then wait for each other for ever.

namespace meshard::detail {

void free_window(MPI_Win& window);

/// Must come before a context asks to be ended by MPI_Finalize, which runs its hooks in reverse.
void prepare_to_free_at_finalize();

/// Local. The windows are freed by rising id, so all ranks of one must give it the same.
void free_at_finalize(std::uint64_t id, MPI_Win window);

}  // namespace meshard::detail
