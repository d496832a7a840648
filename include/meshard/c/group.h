#ifndef MESHARD_C_GROUP_H
#define MESHARD_C_GROUP_H

#include <mpi.h>
#include <stddef.h>

#include "meshard/c/collectives.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Making groups, and releasing them.
 *
 * Each call that gives you a group gives you one reference to it: those below, and also
 * meshard_context_world and meshard_mesh_group. Fetching a group again returns the same handle with
 * one more reference, and takes no memory. The handle is valid until you have released all its
 * references, even if its mesh is destroyed. A group that you never release ends with its context,
 * and calls on it then return MESHARD_ERROR_MISUSE. */

/* Local, and never waits. Gives back one reference, before or after the context is destroyed. NULL
 * is ignored. The group itself lives on while a mesh, tensor, model or pending call uses it. */
MESHARD_API void meshard_group_release(const meshard_group* group);

typedef struct meshard_group_options {
  size_t struct_size;
  const char* name; /* For errors and logs; the same on all ranks. */
  double timeout;   /* In seconds, or MESHARD_NO_TIMEOUT. 0 takes the parent's or the context's. */
} meshard_group_options;
#define MESHARD_GROUP_OPTIONS_INIT {sizeof(meshard_group_options), NULL, 0}

/* Collective over `ranks` alone. A new group of those context ranks, in that order. This rank must
 * be among them. */
MESHARD_API meshard_status meshard_context_make_group(const meshard_context* context,
                                                      const int* ranks, size_t rank_count,
                                                      const meshard_group_options* options,
                                                      const meshard_group** group);

/* Collective. The ranks that give the same `color` form a new group, in the order of their keys,
 * and then of their ranks in `group`. A rank that gives MESHARD_NOBODY gets NULL. */
MESHARD_API meshard_status meshard_group_split(const meshard_group* group, int color, int key,
                                               const meshard_group_options* options,
                                               const meshard_group** part);

/* Collective. A new group of the same ranks, whose calls never meet those of `group`. */
MESHARD_API meshard_status meshard_group_duplicate(const meshard_group* group,
                                                   const meshard_group_options* options,
                                                   const meshard_group** copy);

/* Collective. A new communicator of the group's ranks, in their order. It outlives the group, and
 * you free it with MPI_Comm_free. */
MESHARD_API meshard_status meshard_group_make_mpi_comm(const meshard_group* group, MPI_Comm* comm);

/* Collective. Has NCCL connect the ranks now instead of during their first call, for gathers and
 * for sums of that dtype in that order. A context without a GPU does not need it. */
MESHARD_API meshard_status meshard_group_connect(const meshard_group* group, meshard_dtype dtype,
                                                 meshard_sum_order order);

/* Local. How long this rank waits for the others in this group's calls, also in those under way: a
 * number of seconds, or MESHARD_NO_TIMEOUT. */
MESHARD_API meshard_status meshard_group_set_timeout(const meshard_group* group, double timeout);
MESHARD_API double meshard_group_timeout(const meshard_group* group);

/* The string is valid as long as the handle. */
MESHARD_API const char* meshard_group_name(const meshard_group* group);

/* Writes the context rank of each member, in group order. `ranks` has an entry for each. */
MESHARD_API meshard_status meshard_group_ranks(const meshard_group* group, int* ranks);

#ifdef __cplusplus
}
#endif

#endif
