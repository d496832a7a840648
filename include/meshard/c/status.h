#ifndef MESHARD_C_STATUS_H
#define MESHARD_C_STATUS_H

#include "meshard/version.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add to these. */
typedef int meshard_status;
enum {
  MESHARD_OK = 0,
  MESHARD_ERROR_INVALID_ARGUMENT = 1, /* The call was refused before it did anything. */
  MESHARD_ERROR_MISUSE = 2,           /* The call is not allowed at this point. */
  MESHARD_ERROR_MISMATCH = 3,         /* Ranks disagree on what they are doing. */
  MESHARD_ERROR_TIMEOUT = 4,          /* A rank did not arrive before the deadline. */
  MESHARD_ERROR_PEER_FAILED = 5,      /* Another rank gave up; its error is the cause. */
  MESHARD_ERROR_CANCELLED = 6,        /* Work was dropped, or a function of yours failed. */
  MESHARD_ERROR_OUT_OF_MEMORY = 7,
  MESHARD_ERROR_IO = 8,
  MESHARD_ERROR_BAD_FILE = 9,
  MESHARD_ERROR_MPI = 10,
  MESHARD_ERROR_UNAVAILABLE = 11, /* CUDA was asked for, but a rank cannot use it. */
  MESHARD_ERROR_CUDA = 12,
  MESHARD_ERROR_NCCL = 13,
  MESHARD_ERROR_NOT_FINITE = 14 /* A step changed nothing: a gradient is NaN or infinite. */
};

/* "ok", "timeout", and so on. */
MESHARD_API const char* meshard_status_name(meshard_status status);

/* The message of this thread's latest failure, or "". It is valid until the next one. */
MESHARD_API const char* meshard_last_error(void);

/* Around a call, this has errors and the flight recorder name your file and line:
 * MESHARD_HERE(meshard_barrier(group, NULL)). */
#define MESHARD_HERE(call) (meshard_set_caller(__FILE__, __LINE__), (call))

/* For this thread's next call that returns a status. `file` must last as long as the context. */
MESHARD_API void meshard_set_caller(const char* file, int line);

#ifdef __cplusplus
}
#endif

#endif
