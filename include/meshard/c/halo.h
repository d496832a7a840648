#ifndef MESHARD_C_HALO_H
#define MESHARD_C_HALO_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Collective, but a rank waits only for its neighbors. The first gives each ghost cell the value of
 * the element that it stands for, and the second adds it to that element. */
MESHARD_API meshard_status meshard_tensor_fill_ghosts(const meshard_tensor* tensor);
MESHARD_API meshard_status meshard_tensor_add_ghosts(const meshard_tensor* tensor);

/* The same as a plan: for several tensors at once, on a stream, or in two halves. */
typedef struct meshard_halo meshard_halo;

/* Collective. A run takes these tensors, or any that match them. */
MESHARD_API meshard_status meshard_halo_create(const meshard_tensor* const* fields, size_t count,
                                               meshard_halo** plan);
MESHARD_API void meshard_halo_destroy(meshard_halo* plan);

MESHARD_API meshard_status meshard_halo_fill(const meshard_halo* plan,
                                             const meshard_tensor* const* fields, size_t count,
                                             const meshard_call_options* options);
MESHARD_API meshard_status meshard_halo_add(const meshard_halo* plan,
                                            const meshard_tensor* const* fields, size_t count,
                                            const meshard_call_options* options);

/* The first halves, which wait for no rank, and the second. */
MESHARD_API meshard_status meshard_halo_begin_fill(const meshard_halo* plan,
                                                   const meshard_tensor* const* fields,
                                                   size_t count,
                                                   const meshard_call_options* options);
MESHARD_API meshard_status meshard_halo_begin_add(const meshard_halo* plan,
                                                  const meshard_tensor* const* fields, size_t count,
                                                  const meshard_call_options* options);
MESHARD_API meshard_status meshard_halo_finish(const meshard_halo* plan,
                                               const meshard_call_options* options);

/* The other context ranks that this one exchanges cells with. The list lives as long as the plan.
 */
MESHARD_API meshard_status meshard_halo_neighbors(const meshard_halo* plan, const int** ranks,
                                                  size_t* count);

#ifdef __cplusplus
}
#endif

#endif
