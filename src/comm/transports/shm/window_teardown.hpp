#pragma once

#include <mpi.h>

#include <cstdint>

// Freeing MPI windows, which is collective: at once, or for a failed context in MPI_Finalize.
//
// Open MPI would free the remaining windows there by itself, but in the order of a table whose
// slots it reuses. That order can differ between ranks, which then wait for each other for ever.

namespace meshard::detail {

void free_window(MPI_Win& window);

/// Sets the attribute on MPI_COMM_SELF whose deletion frees the windows. MPI_Finalize deletes the
/// newest attribute first, so call this before a context sets the one that ends it.
void prepare_to_free_at_finalize();

/// Local. Windows are freed in the order of their ids, so all ranks of a window pass the same id.
void free_at_finalize(std::uint64_t id, MPI_Win window);

}  // namespace meshard::detail
