/* The whole C API, for C99 and later. Each call has the contract of the C++ call of its name.
 *
 * A call returns a status, and writes its results only on success. One that returns a plain value
 * gives -1 or NULL for a NULL handle. Either way, meshard_last_error says why.
 *
 * What has a _destroy is yours to destroy, in any order; NULL is ignored. But memory must outlive
 * the work that is enqueued on it. Strings and lists are copied, unless a call says otherwise.
 * Groups are counted references, which you release; see group.h.
 *
 * Options may be NULL. Otherwise start from their _INIT, which stamps their size, so that a program
 * also runs with a later library, whose options have grown. */
#ifndef MESHARD_MESHARD_H
#define MESHARD_MESHARD_H

#include "meshard/c/checkpoint.h"
#include "meshard/c/collectives.h"
#include "meshard/c/context.h"
#include "meshard/c/fsdp.h"
#include "meshard/c/group.h"
#include "meshard/c/halo.h"
#include "meshard/c/nonblocking.h"
#include "meshard/c/optimizer.h"
#include "meshard/c/preemption.h"
#include "meshard/c/request.h"
#include "meshard/c/statistics.h"
#include "meshard/c/status.h"
#include "meshard/c/tensor.h"
#include "meshard/c/view.h"

#endif
