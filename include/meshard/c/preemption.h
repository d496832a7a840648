#ifndef MESHARD_C_PREEMPTION_H
#define MESHARD_C_PREEMPTION_H

#include "meshard/c/group.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Lets a job save before a scheduler ends it. While one of these lives, SIGTERM and SIGUSR1 are
 * noted, and do not end the process. */
typedef struct meshard_preemption meshard_preemption;

/* Local. `group` holds the ranks that stop together. */
MESHARD_API meshard_status meshard_preemption_create(const meshard_group* group,
                                                     meshard_preemption** preemption);
MESHARD_API void meshard_preemption_destroy(meshard_preemption* preemption);

/* Collective; call it once a step. `stop` becomes 1 in the same call on all ranks, once any of them
 * has had a signal or has requested it. `signal_number` may be NULL, and is 0 without a signal. */
MESHARD_API meshard_status meshard_preemption_should_stop(meshard_preemption* preemption, int* stop,
                                                          int* signal_number);

/* Local. For a reason of your own, such as a time limit. */
MESHARD_API meshard_status meshard_preemption_request_stop(meshard_preemption* preemption);

#ifdef __cplusplus
}
#endif

#endif
