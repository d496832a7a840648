#ifndef MESHARD_C_TENSOR_H
#define MESHARD_C_TENSOR_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/collectives.h"
#include "meshard/c/request.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A tensor that is spread over a mesh. Shapes are row-major, and ranks are the context's.
 *
 * A split names the axes that cut each dimension: "tp+dp,-" cuts the first of two by tp and then by
 * dp, "x:3:7" cuts by x before the indices 3 and 7, and "x:balanced" cuts into lengths that differ
 * by at most 1. NULL cuts nothing. */
typedef struct meshard_tensor meshard_tensor;

#define MESHARD_MAX_DIMS 8

/* A rectangular part of a tensor. */
typedef struct meshard_box {
  size_t ndim;
  int64_t offset[MESHARD_MAX_DIMS];
  int64_t shape[MESHARD_MAX_DIMS];
} meshard_box;

/* Local. The part that a rank would hold. */
MESHARD_API meshard_status meshard_box_of(const meshard_mesh* mesh, const int64_t* shape,
                                          size_t ndim, const char* split, int rank,
                                          meshard_box* box);

/* Local. `sizes` has an entry for each dimension. It replaces those that are MESHARD_REST, so that
 * all multiply to `ranks` and cut the least surface. */
MESHARD_API meshard_status meshard_choose_grid(const int64_t* shape, size_t ndim, int ranks,
                                               int* sizes);

typedef struct meshard_tensor_options {
  size_t struct_size;
  const char* partial; /* Axes whose ranks each hold a term, which `partial_op` reduces. */
  meshard_op partial_op;
  meshard_device device;      /* Not for wrapped memory, which has its own. */
  const int64_t* ghost_width; /* For each dimension, the ghost cells on each side. NULL for none. */
  const int* periodic;        /* For each dimension, whether it wraps around. NULL for none. */
  int corners; /* Whether edges and corners are exchanged, and not the faces alone. */
  int reserved;
} meshard_tensor_options;
#define MESHARD_TENSOR_OPTIONS_INIT \
  {sizeof(meshard_tensor_options), NULL, MESHARD_SUM, MESHARD_DEVICE_DEFAULT, NULL, NULL, 0, 0}

/* Collective. Zeroed storage of its own. */
MESHARD_API meshard_status meshard_tensor_create(const meshard_mesh* mesh, const int64_t* shape,
                                                 size_t ndim, meshard_dtype dtype,
                                                 const char* split,
                                                 const meshard_tensor_options* options,
                                                 meshard_tensor** tensor);

/* Collective. `memory` must outlive the tensor's use, and begins with the part's first element, or
 * with its first ghost cell. `part_shape`, without ghost cells, and `strides`, in elements, have
 * `ndim` entries. NULL strides are dense. */
MESHARD_API meshard_status meshard_tensor_wrap(const meshard_mesh* mesh, const int64_t* shape,
                                               size_t ndim, const char* split, meshard_view memory,
                                               const int64_t* part_shape, const int64_t* strides,
                                               const meshard_tensor_options* options,
                                               meshard_tensor** tensor);

MESHARD_API void meshard_tensor_destroy(meshard_tensor* tensor);

/* This rank's part, and its elements, which must be dense. */
MESHARD_API meshard_status meshard_tensor_box(const meshard_tensor* tensor, meshard_box* box);
MESHARD_API meshard_status meshard_tensor_local(const meshard_tensor* tensor, meshard_view* view);

/* Its memory from the first ghost cell on, and a stride for each dimension. A part without cells
 * has no ghost cells either. */
MESHARD_API meshard_status meshard_tensor_storage(const meshard_tensor* tensor, meshard_view* view,
                                                  int64_t* strides);

/* Local. The rank that holds an element. Outside a dimension that is not periodic: MESHARD_NOBODY.
 */
MESHARD_API meshard_status meshard_tensor_owner_of(const meshard_tensor* tensor,
                                                   const int64_t* index, int* rank);

/* Gives the element at an index of the whole tensor. */
typedef double (*meshard_fill_function)(const int64_t* index, void* user);

/* Local, for float and complex dtypes. Random ones have the same bits on any mesh. */
MESHARD_API meshard_status meshard_tensor_fill(const meshard_tensor* tensor,
                                               meshard_fill_function value_at, void* user);
MESHARD_API meshard_status meshard_tensor_fill_uniform(const meshard_tensor* tensor, uint64_t seed,
                                                       double low, double high);
MESHARD_API meshard_status meshard_tensor_fill_normal(const meshard_tensor* tensor, uint64_t seed,
                                                      double mean, double deviation);

/* Collective. `whole` is the whole tensor. Only the root's counts, but for all_gather. */
MESHARD_API meshard_status meshard_tensor_scatter(const meshard_tensor* tensor, meshard_view whole,
                                                  int root);
MESHARD_API meshard_status meshard_tensor_gather(const meshard_tensor* tensor, meshard_view whole,
                                                 int root);
MESHARD_API meshard_status meshard_tensor_all_gather(const meshard_tensor* tensor,
                                                     meshard_view whole);

/* Collective over both meshes. Gives `target` the value of a tensor of any layout. */
MESHARD_API meshard_status meshard_tensor_copy(const meshard_tensor* source,
                                               const meshard_tensor* target);

/* The same as a plan, for doing it often or on a stream. Making and running it are collective. */
typedef struct meshard_redistribution meshard_redistribution;

typedef struct meshard_redistribution_options {
  size_t struct_size;
  size_t scratch_bytes; /* 0 leaves it to meshard. */
  meshard_sum_order order;
  int reserved;
} meshard_redistribution_options;
#define MESHARD_REDISTRIBUTION_OPTIONS_INIT \
  {sizeof(meshard_redistribution_options), 0, MESHARD_ORDER_AUTOMATIC, 0}

MESHARD_API meshard_status meshard_redistribution_create(
    const meshard_tensor* source, const meshard_tensor* target,
    const meshard_redistribution_options* options, meshard_redistribution** plan);
MESHARD_API meshard_status meshard_redistribution_run(const meshard_redistribution* plan,
                                                      const meshard_tensor* source,
                                                      const meshard_tensor* target,
                                                      const meshard_call_options* options);

/* The non-blocking form of a run. The request keeps the plan and both tensors alive, but not the
 * memory that a tensor wraps. */
MESHARD_API meshard_status meshard_redistribution_irun(const meshard_redistribution* plan,
                                                       const meshard_tensor* source,
                                                       const meshard_tensor* target,
                                                       const meshard_call_options* options,
                                                       meshard_request** request);

MESHARD_API void meshard_redistribution_destroy(meshard_redistribution* plan);

#ifdef __cplusplus
}
#endif

#endif
