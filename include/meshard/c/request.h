#ifndef MESHARD_C_REQUEST_H
#define MESHARD_C_REQUEST_H

#include "meshard/c/collectives.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A non-blocking call that is under way, as from meshard_iall_reduce. Its memory must stay alive
 * and untouched until it is complete. Any thread may use a request, and all calls here are local.
 */
typedef struct meshard_request meshard_request;

/* Sets `complete` to 1 if the call is complete and its callbacks have run, and otherwise to 0. Does
 * not block. If the call has failed, this returns its error. A NULL request counts as complete. */
MESHARD_API meshard_status meshard_request_test(const meshard_request* request, int* complete);

/* Blocks until the request is complete, and returns the call's error if it has failed. Unlike
 * MPI_Wait, it does not free the request. */
MESHARD_API meshard_status meshard_request_wait(const meshard_request* request);

/* A new handle to the end of the call, for meshard_stream_wait. Destroy it, and do not record it.
 */
MESHARD_API meshard_status meshard_request_event(const meshard_request* request,
                                                 meshard_event** event);

/* Gets MESHARD_OK and "", or the call's error. `message` is valid until the callback returns. */
typedef void (*meshard_request_callback)(meshard_status status, const char* message, void* user);

/* Runs the callback once, when the call is complete or has failed: on the progress thread, inside
 * another meshard call, or at once if it is complete already. It must not block or communicate, but
 * it may destroy its request. */
MESHARD_API meshard_status meshard_request_then(const meshard_request* request,
                                                meshard_request_callback callback, void* user);

/* Keeps the buffer's memory until the call is complete and its callbacks have run. The handle stays
 * yours, and you may destroy it at once. */
MESHARD_API meshard_status meshard_request_keep_buffer(const meshard_request* request,
                                                       const meshard_buffer* buffer);

typedef void (*meshard_release_function)(void* owner);

/* The same for memory of your own: `release(owner)` runs once after the callbacks, under their
 * rules, also if the call has failed. `free` will do. If this returns an error, it never runs. */
MESHARD_API meshard_status meshard_request_keep(const meshard_request* request,
                                                meshard_release_function release, void* owner);

/* Lets the call go on after the request is destroyed. The context's end waits for it. */
MESHARD_API meshard_status meshard_request_detach(const meshard_request* request);

/* Drops the call without waiting for other ranks, unless it is complete. Its group then fails with
 * MESHARD_ERROR_CANCELLED, and on a GPU the whole context does. */
MESHARD_API meshard_status meshard_request_cancel(const meshard_request* request);

/* Waits for the call, unless it is detached. Wait first to hear of a failure. */
MESHARD_API void meshard_request_destroy(meshard_request* request);

#ifdef __cplusplus
}
#endif

#endif
