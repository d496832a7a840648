// MPI's life in a Python process, and what becomes of the open contexts when the process ends.

#pragma once

#include "bindings.hpp"

namespace meshard::python {

/// Collective. Makes a context on the communicator with that Fortran handle, or on all ranks. It
/// stays open until `end_context`, or until the process ends.
ContextPointer open_context(std::optional<MPI_Fint> comm, ContextOptions options);

/// Before a context's end. Scripts often return early on one rank, and the others' collectives then
/// fail at once, with this reason, instead of at their timeout.
void announce_departure(Context& context, const std::string& reason);

/// Frees a context that was closed or failed.
void end_context(PyContext& context);

}  // namespace meshard::python
