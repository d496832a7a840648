#ifndef MESHARD_C_FSDP_H
#define MESHARD_C_FSDP_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A fully sharded data parallel model. All ranks of its mesh make the same calls. */
typedef struct meshard_fsdp meshard_fsdp;
typedef struct meshard_unit meshard_unit;   /* Belongs to its model. */
typedef struct meshard_param meshard_param; /* Belongs to its model. */
typedef struct meshard_pass
    meshard_pass; /* Belongs to its unit, or to the function that is given it. */

/* Each is f32, bf16 or f16. `param` may also be f8_e4m3, for codes and scales, and a frozen
 * parameter may be stored in any dtype. What a parameter leaves open comes from its unit, then its
 * model. */
typedef struct meshard_precision {
  meshard_dtype param;  /* What passes read. As `stored`. */
  meshard_dtype grad;   /* What passes write. As `param`. */
  meshard_dtype stored; /* Of the shards. f32. */
  meshard_dtype reduce; /* Of the shards' gradients. f32. */
} meshard_precision;
#define MESHARD_PRECISION_INIT \
  {MESHARD_DTYPE_DEFAULT, MESHARD_DTYPE_DEFAULT, MESHARD_DTYPE_DEFAULT, MESHARD_DTYPE_DEFAULT}

typedef struct meshard_fsdp_options {
  size_t struct_size;
  const char* shard; /* By default all axes that have no other role. */
  const char* replicate;
  const char* tensor_parallel;
  const meshard_stream* stream; /* On a GPU, the one that passes compute on. */
  size_t memory_budget;         /* In bytes. 0 is none. */
  meshard_precision precision;
  int prefetch; /* -1 is one unit, or as many as the budget allows. */
  int reshard_after_forward;
  int local_accumulation; /* Makes room for MESHARD_SYNC_NONE. */
  meshard_sum_order order;
  int quantize;            /* Gathers carry fp8 codes, and passes read values in `param`. */
  int block_size;          /* The elements that share a scale. */
  int reshard_within_node; /* So that the gather for backward does not cross the network. */
  int offload;             /* On a GPU, keeps the shards and the optimizer on the host. */
} meshard_fsdp_options;
#define MESHARD_FSDP_OPTIONS_INIT                                                             \
  {sizeof(meshard_fsdp_options), NULL, NULL, NULL, NULL, 0, MESHARD_PRECISION_INIT, -1, 1, 0, \
   MESHARD_ORDER_AUTOMATIC,      0,    128,  0,    0}

typedef struct meshard_unit_options {
  size_t struct_size;
  const char* prefix; /* Of its parameters' names. By default the unit's name and a dot. */
  const char* shard;  /* By default the model's; "" is no axis at all. */
  meshard_precision precision;
  int reshard_after_forward; /* -1 is the model's. */
  int reserved;
  int quantize;            /* -1 is the model's. */
  int reshard_within_node; /* -1 is the model's. */
  int encloses;            /* Its passes stay open around those of other units. */
  int reserved2;
} meshard_unit_options;
#define MESHARD_UNIT_OPTIONS_INIT \
  {sizeof(meshard_unit_options), NULL, NULL, MESHARD_PRECISION_INIT, -1, 0, -1, -1, 0, 0}

typedef struct meshard_param_options {
  size_t struct_size;
  const char* split;
  const char* partial_grad; /* Tensor-parallel axes over which its gradient is summed. */
  meshard_precision precision;
  int trainable;
  int reserved;
  int quantize; /* -1 is the unit's. */
  int reserved2;
} meshard_param_options;
#define MESHARD_PARAM_OPTIONS_INIT \
  {sizeof(meshard_param_options), NULL, NULL, MESHARD_PRECISION_INIT, 1, 0, -1, 0}

/* Describing a model. */

MESHARD_API meshard_status meshard_fsdp_create(const meshard_mesh* mesh,
                                               const meshard_fsdp_options* options,
                                               meshard_fsdp** model);
MESHARD_API void meshard_fsdp_destroy(meshard_fsdp* model);
MESHARD_API meshard_status meshard_fsdp_add_unit(meshard_fsdp* model, const char* name,
                                                 const meshard_unit_options* options,
                                                 const meshard_unit** unit);
MESHARD_API meshard_status meshard_unit_add(const meshard_unit* unit, const char* name,
                                            const int64_t* shape, size_t ndim,
                                            const meshard_param_options* options,
                                            const meshard_param** param);

/* A tied weight, which another unit owns. `name` may be NULL, or a second name for checkpoints. */
MESHARD_API meshard_status meshard_unit_uses(const meshard_unit* unit, const meshard_param* param,
                                             const char* name);

/* A tensor that is saved with the model, but is no parameter. */
MESHARD_API meshard_status meshard_fsdp_add_buffer(meshard_fsdp* model, const char* name,
                                                   const meshard_tensor* tensor);

/* Collective. Allocates everything. */
MESHARD_API meshard_status meshard_fsdp_build(meshard_fsdp* model);

/* The bytes that it has allocated on each rank: on its device, and on the host for `offload`. */
MESHARD_API meshard_status meshard_fsdp_memory(const meshard_fsdp* model, size_t* bytes);
MESHARD_API meshard_status meshard_fsdp_offloaded_memory(const meshard_fsdp* model, size_t* bytes);

/* A step. */

/* Returns 0, or else the pass fails with MESHARD_ERROR_CANCELLED. It must not longjmp. */
typedef int (*meshard_pass_function)(const meshard_pass* pass, void* user);

MESHARD_API meshard_status meshard_unit_forward(const meshard_unit* unit,
                                                meshard_pass_function body, void* user);
MESHARD_API meshard_status meshard_unit_backward(const meshard_unit* unit,
                                                 meshard_pass_function body, void* user);

/* The same passes, for hooks. Passes of different units may end in any order. From the first of
 * these calls on, the unit's values have one address for life. `pass` may be NULL. */
MESHARD_API meshard_status meshard_unit_begin_forward(const meshard_unit* unit,
                                                      const meshard_pass** pass);
MESHARD_API meshard_status meshard_unit_end_forward(const meshard_unit* unit);
MESHARD_API meshard_status meshard_unit_begin_backward(const meshard_unit* unit,
                                                       const meshard_pass** pass);
MESHARD_API meshard_status meshard_unit_end_backward(const meshard_unit* unit);

/* Drops those that are still open. After a backward pass, meshard_fsdp_zero_grad must follow. */
MESHARD_API meshard_status meshard_fsdp_cancel_passes(meshard_fsdp* model);

/* This rank's part. Never write to it: the ranks of a node may share one copy. */
MESHARD_API meshard_status meshard_pass_value(const meshard_pass* pass, const meshard_param* param,
                                              meshard_view* value);

/* For a parameter whose `param` dtype is f8_e4m3: one bf16 for each block of its codes. */
MESHARD_API meshard_status meshard_pass_scales(const meshard_pass* pass, const meshard_param* param,
                                               meshard_view* scales);

/* Backward only. The first starts as zero; of the second, write every element. */
MESHARD_API meshard_status meshard_pass_grad(const meshard_pass* pass, const meshard_param* param,
                                             meshard_view* grad);
MESHARD_API meshard_status meshard_pass_grad_to_overwrite(const meshard_pass* pass,
                                                          const meshard_param* param,
                                                          meshard_view* grad);

/* Starts to gather the unit, and holds it until it is released. meshard_param_gathered waits. */
MESHARD_API meshard_status meshard_unit_gather(const meshard_unit* unit);
MESHARD_API meshard_status meshard_unit_release(const meshard_unit* unit);

typedef int meshard_grad_sync;
enum {
  MESHARD_SYNC_ALL = 0,
  MESHARD_SYNC_SHARDS = 1, /* Into the shards, but not between their replicas. */
  MESHARD_SYNC_NONE = 2
};

MESHARD_API meshard_status meshard_fsdp_set_grad_sync(meshard_fsdp* model, meshard_grad_sync sync);
MESHARD_API meshard_status meshard_fsdp_set_grad_divisor(meshard_fsdp* model, double divisor);
MESHARD_API meshard_status meshard_fsdp_finish_backward(meshard_fsdp* model);
MESHARD_API meshard_status meshard_fsdp_zero_grad(meshard_fsdp* model);
MESHARD_API meshard_status meshard_fsdp_invalidate(meshard_fsdp* model);

/* Sums the gradient of a weight that several pipeline stages hold under this name. All ranks of
 * `across` call it once a step, after the last meshard_fsdp_finish_backward. */
MESHARD_API meshard_status meshard_fsdp_sum_shared_grad(meshard_fsdp* model, const char* name,
                                                        const meshard_group* across);

typedef int meshard_norm;
enum { MESHARD_NORM_TWO = 0, MESHARD_NORM_MAX = 1 };

typedef struct meshard_clip_options {
  size_t struct_size;
  const meshard_group* across; /* The ranks whose models count together, as in a pipeline. */
  meshard_norm norm;
  int reserved;
} meshard_clip_options;
#define MESHARD_CLIP_OPTIONS_INIT {sizeof(meshard_clip_options), NULL, MESHARD_NORM_TWO, 0}

/* `norm` may be NULL, and then a GPU is not waited for. */
MESHARD_API meshard_status meshard_fsdp_clip_grad_norm(meshard_fsdp* model, double max_norm,
                                                       const meshard_clip_options* options,
                                                       double* norm);

/* Parameters. The *part* is what passes see; the *piece* is the run of it that this rank keeps. */

MESHARD_API const char* meshard_param_name(const meshard_param* param);
MESHARD_API meshard_status meshard_param_box(const meshard_param* param, meshard_box* part);
MESHARD_API meshard_status meshard_param_set_trainable(const meshard_param* param, int trainable);
MESHARD_API meshard_status meshard_param_shard(const meshard_param* param, meshard_view* piece);
MESHARD_API meshard_status meshard_param_shard_grad(const meshard_param* param,
                                                    meshard_view* piece);

/* The row-major index, in the part, of the piece's first element. */
MESHARD_API meshard_status meshard_param_shard_offset(const meshard_param* param, int64_t* offset);

/* The part, while its unit is in a pass or held. Never write to it. */
MESHARD_API meshard_status meshard_param_gathered(const meshard_param* param, meshard_view* value);

MESHARD_API meshard_status meshard_param_fill(const meshard_param* param,
                                              meshard_fill_function value_at, void* user);
MESHARD_API meshard_status meshard_param_fill_uniform(const meshard_param* param, uint64_t seed,
                                                      double low, double high);
MESHARD_API meshard_status meshard_param_fill_normal(const meshard_param* param, uint64_t seed,
                                                     double mean, double deviation);

#ifdef __cplusplus
}
#endif

#endif
