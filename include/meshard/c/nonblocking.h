#ifndef MESHARD_C_NONBLOCKING_H
#define MESHARD_C_NONBLOCKING_H

#include <stddef.h>

#include "meshard/c/collectives.h"
#include "meshard/c/request.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The non-blocking forms of the calls in collectives.h. Each gives a request, which you destroy,
 * and matches its blocking and enqueued forms on other ranks.
 *
 * With a stream in its options, a call starts after the work that is on that stream now, and does
 * not hold the stream back. On a GPU, a call without a stream starts after the work on CUDA's
 * legacy default stream. */

MESHARD_API meshard_status meshard_iall_reduce(const meshard_group* group, meshard_view input,
                                               meshard_view output, meshard_op op,
                                               const meshard_call_options* options,
                                               meshard_request** request);
MESHARD_API meshard_status meshard_ireduce(const meshard_group* group, meshard_view input,
                                           meshard_view output, meshard_op op, int root,
                                           const meshard_call_options* options,
                                           meshard_request** request);
MESHARD_API meshard_status meshard_ireduce_scatter(const meshard_group* group, meshard_view input,
                                                   meshard_view output, meshard_op op,
                                                   const meshard_call_options* options,
                                                   meshard_request** request);
MESHARD_API meshard_status meshard_ireduce_scatter_v(const meshard_group* group, meshard_view input,
                                                     meshard_view output, const size_t* counts,
                                                     meshard_op op,
                                                     const meshard_call_options* options,
                                                     meshard_request** request);
MESHARD_API meshard_status meshard_iscan(const meshard_group* group, meshard_view input,
                                         meshard_view output, meshard_op op,
                                         const meshard_call_options* options,
                                         meshard_request** request);
MESHARD_API meshard_status meshard_iexclusive_scan(const meshard_group* group, meshard_view input,
                                                   meshard_view output, meshard_op op,
                                                   const meshard_call_options* options,
                                                   meshard_request** request);
MESHARD_API meshard_status meshard_iall_gather(const meshard_group* group, meshard_view input,
                                               meshard_view output,
                                               const meshard_call_options* options,
                                               meshard_request** request);
MESHARD_API meshard_status meshard_iall_gather_v(const meshard_group* group, meshard_view input,
                                                 meshard_view output, const size_t* counts,
                                                 const meshard_call_options* options,
                                                 meshard_request** request);
MESHARD_API meshard_status meshard_igather(const meshard_group* group, meshard_view input,
                                           meshard_view output, int root,
                                           const meshard_call_options* options,
                                           meshard_request** request);
MESHARD_API meshard_status meshard_igather_v(const meshard_group* group, meshard_view input,
                                             meshard_view output, const size_t* counts, int root,
                                             const meshard_call_options* options,
                                             meshard_request** request);
MESHARD_API meshard_status meshard_ibroadcast(const meshard_group* group, meshard_view input,
                                              meshard_view output, int root,
                                              const meshard_call_options* options,
                                              meshard_request** request);
MESHARD_API meshard_status meshard_iscatter(const meshard_group* group, meshard_view input,
                                            meshard_view output, int root,
                                            const meshard_call_options* options,
                                            meshard_request** request);
MESHARD_API meshard_status meshard_iscatter_v(const meshard_group* group, meshard_view input,
                                              meshard_view output, const size_t* counts, int root,
                                              const meshard_call_options* options,
                                              meshard_request** request);
MESHARD_API meshard_status meshard_iall_to_all(const meshard_group* group, meshard_view input,
                                               meshard_view output,
                                               const meshard_call_options* options,
                                               meshard_request** request);
MESHARD_API meshard_status meshard_iall_to_all_v(const meshard_group* group, meshard_view input,
                                                 meshard_view output, const size_t* input_counts,
                                                 const size_t* output_counts,
                                                 const meshard_call_options* options,
                                                 meshard_request** request);
MESHARD_API meshard_status meshard_ibarrier(const meshard_group* group,
                                            const meshard_call_options* options,
                                            meshard_request** request);

MESHARD_API meshard_status meshard_isend(const meshard_group* group, meshard_view input, int to,
                                         const meshard_call_options* options,
                                         meshard_request** request);
MESHARD_API meshard_status meshard_irecv(const meshard_group* group, meshard_view output, int from,
                                         const meshard_call_options* options,
                                         meshard_request** request);
/* `info` is written when the request is complete, and must last until then. */
MESHARD_API meshard_status meshard_irecv_up_to(const meshard_group* group, meshard_view output,
                                               int from, const meshard_call_options* options,
                                               meshard_message_info* info,
                                               meshard_request** request);
MESHARD_API meshard_status meshard_iexchange(const meshard_group* group, meshard_view input, int to,
                                             meshard_view output, int from,
                                             const meshard_call_options* options,
                                             meshard_request** request);

#ifdef __cplusplus
}
#endif

#endif
