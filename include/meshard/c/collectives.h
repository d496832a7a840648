#ifndef MESHARD_C_COLLECTIVES_H
#define MESHARD_C_COLLECTIVES_H

#include <stddef.h>

#include "meshard/c/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int meshard_op;
enum {
  MESHARD_SUM = 0,
  MESHARD_AVG = 1,
  MESHARD_PROD = 2,
  MESHARD_MIN = 3,
  MESHARD_MAX = 4,
  MESHARD_LOGICAL_AND = 5,
  MESHARD_LOGICAL_OR = 6,
  MESHARD_LOGICAL_XOR = 7,
  MESHARD_BIT_AND = 8,
  MESHARD_BIT_OR = 9,
  MESHARD_BIT_XOR = 10
};

/* Who adds, on GPUs: meshard's kernel in a fixed order, or NCCL. */
typedef int meshard_sum_order;
enum { MESHARD_ORDER_AUTOMATIC = 0, MESHARD_ORDER_ORDERED = 1, MESHARD_ORDER_NATIVE = 2 };

/* As a peer: that half of the call is left out. As the color of a split: no group. */
#define MESHARD_NOBODY (-2147483647 - 1)

/* For a receive or a probe on the host: any other rank of the group, and any tag. */
#define MESHARD_ANY_SOURCE (-2147483647)
#define MESHARD_ANY_TAG (-2147483646)

/* Your own reduction, for host memory. It must be associative; the ranks' values are combined from
 * left to right. A call keeps it for as long as it needs it, but `user` must last that long too. */
typedef struct meshard_custom_op meshard_custom_op;

/* Sets each of `count` records of `right` to its combination with that of `left`. */
typedef void (*meshard_combine_function)(const void* left, void* right, size_t count, void* user);

MESHARD_API meshard_status meshard_custom_op_create(meshard_combine_function combine,
                                                    size_t record_bytes, void* user,
                                                    meshard_custom_op** op);
MESHARD_API void meshard_custom_op_destroy(meshard_custom_op* op);

/* A call refuses a field that is set, but that it has no use for. */
typedef struct meshard_call_options {
  size_t struct_size;
  const meshard_stream* stream; /* With one the call is enqueued; without, it is done on return. */
  meshard_sum_order order;
  int accumulate; /* Add to the output's old value. Only for a reduce_scatter. */
  const double*
      factor; /* Multiplies this rank's input of a sum. All ranks give one, or none does. */
  const meshard_custom_op* custom; /* Instead of the op, which must be MESHARD_SUM. */
  /* Where each slice starts, for a view that has counts. By default they lie side by side. */
  const size_t* input_displacements;
  const size_t* output_displacements;
  size_t record_size; /* Counts and displacements are in records of so many elements. 0 means 1. */
  int send_tag;
  int recv_tag;
} meshard_call_options;
#define MESHARD_CALL_OPTIONS_INIT \
  {sizeof(meshard_call_options), NULL, MESHARD_ORDER_AUTOMATIC, 0, NULL, NULL, NULL, NULL, 0, 0, 0}

/* Input and output may have different float dtypes. Roots and peers are ranks of the group, and
 * lists of counts have an entry for each. */

MESHARD_API meshard_status meshard_all_reduce(const meshard_group* group, meshard_view input,
                                              meshard_view output, meshard_op op,
                                              const meshard_call_options* options);
MESHARD_API meshard_status meshard_reduce(const meshard_group* group, meshard_view input,
                                          meshard_view output, meshard_op op, int root,
                                          const meshard_call_options* options);
MESHARD_API meshard_status meshard_reduce_scatter(const meshard_group* group, meshard_view input,
                                                  meshard_view output, meshard_op op,
                                                  const meshard_call_options* options);
MESHARD_API meshard_status meshard_reduce_scatter_v(const meshard_group* group, meshard_view input,
                                                    meshard_view output, const size_t* counts,
                                                    meshard_op op,
                                                    const meshard_call_options* options);
MESHARD_API meshard_status meshard_scan(const meshard_group* group, meshard_view input,
                                        meshard_view output, meshard_op op,
                                        const meshard_call_options* options);
MESHARD_API meshard_status meshard_exclusive_scan(const meshard_group* group, meshard_view input,
                                                  meshard_view output, meshard_op op,
                                                  const meshard_call_options* options);
MESHARD_API meshard_status meshard_all_gather(const meshard_group* group, meshard_view input,
                                              meshard_view output,
                                              const meshard_call_options* options);
MESHARD_API meshard_status meshard_all_gather_v(const meshard_group* group, meshard_view input,
                                                meshard_view output, const size_t* counts,
                                                const meshard_call_options* options);
MESHARD_API meshard_status meshard_gather(const meshard_group* group, meshard_view input,
                                          meshard_view output, int root,
                                          const meshard_call_options* options);
MESHARD_API meshard_status meshard_gather_v(const meshard_group* group, meshard_view input,
                                            meshard_view output, const size_t* counts, int root,
                                            const meshard_call_options* options);
MESHARD_API meshard_status meshard_broadcast(const meshard_group* group, meshard_view input,
                                             meshard_view output, int root,
                                             const meshard_call_options* options);
MESHARD_API meshard_status meshard_scatter(const meshard_group* group, meshard_view input,
                                           meshard_view output, int root,
                                           const meshard_call_options* options);
MESHARD_API meshard_status meshard_scatter_v(const meshard_group* group, meshard_view input,
                                             meshard_view output, const size_t* counts, int root,
                                             const meshard_call_options* options);
MESHARD_API meshard_status meshard_all_to_all(const meshard_group* group, meshard_view input,
                                              meshard_view output,
                                              const meshard_call_options* options);
MESHARD_API meshard_status meshard_all_to_all_v(const meshard_group* group, meshard_view input,
                                                meshard_view output, const size_t* input_counts,
                                                const size_t* output_counts,
                                                const meshard_call_options* options);

/* Blocks. Gives what each rank has listed for this one. */
MESHARD_API meshard_status meshard_receive_counts(const meshard_group* group,
                                                  const size_t* send_counts,
                                                  size_t* received_counts);

/* Blocks. An all_to_all_v that finds its output's counts, and puts the slices side by side at the
 * output's start. An output without room for them is refused. */
MESHARD_API meshard_status meshard_all_to_all_v_up_to(const meshard_group* group,
                                                      meshard_view input, meshard_view output,
                                                      const size_t* input_counts,
                                                      size_t* output_counts,
                                                      const meshard_call_options* options);

MESHARD_API meshard_status meshard_barrier(const meshard_group* group,
                                           const meshard_call_options* options);

MESHARD_API meshard_status meshard_send(const meshard_group* group, meshard_view input, int to,
                                        const meshard_call_options* options);
MESHARD_API meshard_status meshard_recv(const meshard_group* group, meshard_view output, int from,
                                        const meshard_call_options* options);
MESHARD_API meshard_status meshard_exchange(const meshard_group* group, meshard_view input, int to,
                                            meshard_view output, int from,
                                            const meshard_call_options* options);

/* A message that was received, or that is waiting. */
typedef struct meshard_message_info {
  int source;
  int tag;
  size_t count; /* In the receive's records. From a probe, in elements. */
  meshard_dtype dtype;
  int reserved;
} meshard_message_info;

/* Blocks. Receives a message of any length that fits, into host memory. */
MESHARD_API meshard_status meshard_recv_up_to(const meshard_group* group, meshard_view output,
                                              int from, const meshard_call_options* options,
                                              meshard_message_info* info);

/* Waits for a message that no receive has taken, and leaves it for the next that fits. The second
 * does not wait, and gives the source MESHARD_NOBODY if there is none. */
MESHARD_API meshard_status meshard_probe(const meshard_group* group, int from, int tag,
                                         meshard_message_info* info);
MESHARD_API meshard_status meshard_try_probe(const meshard_group* group, int from, int tag,
                                             meshard_message_info* info);

/* Local. Converts between float dtypes, or copies between the host and a GPU. */
MESHARD_API meshard_status meshard_cast(meshard_view input, meshard_view output,
                                        const meshard_call_options* options);

/* Zeroed memory, which ends with its context at the latest. */
typedef struct meshard_buffer meshard_buffer;

typedef struct meshard_allocate_options {
  size_t struct_size;
  meshard_device device;
  int symmetric; /* All ranks use it alike, so it can be registered with NCCL. */
} meshard_allocate_options;
#define MESHARD_ALLOCATE_OPTIONS_INIT {sizeof(meshard_allocate_options), MESHARD_DEVICE_DEFAULT, 0}

/* Collective. Peers on a node read it in place. */
MESHARD_API meshard_status meshard_group_allocate(const meshard_group* group, size_t count,
                                                  meshard_dtype dtype,
                                                  const meshard_allocate_options* options,
                                                  meshard_buffer** buffer);

/* Local: on the context's device, or host memory that its GPU copies to and from directly. */
MESHARD_API meshard_status meshard_context_allocate(const meshard_context* context, size_t count,
                                                    meshard_dtype dtype, meshard_buffer** buffer);
MESHARD_API meshard_status meshard_context_allocate_pinned(const meshard_context* context,
                                                           size_t count, meshard_dtype dtype,
                                                           meshard_buffer** buffer);

MESHARD_API meshard_status meshard_buffer_view(const meshard_buffer* buffer, meshard_view* view);
MESHARD_API void meshard_buffer_destroy(meshard_buffer* buffer);

#ifdef __cplusplus
}
#endif

#endif
