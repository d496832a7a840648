#ifndef MESHARD_C_CONTEXT_H
#define MESHARD_C_CONTEXT_H

#include <mpi.h>
#include <stddef.h>

#include "meshard/c/status.h"
#include "meshard/c/view.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct meshard_context meshard_context;
typedef struct meshard_mesh meshard_mesh;
typedef struct meshard_group meshard_group; /* group.h says how long one lives. */
typedef struct meshard_stream meshard_stream;
typedef struct meshard_event meshard_event;

/* Contexts. Making, closing and destroying one are collective. */

/* As a timeout: wait without limit. It is infinity. */
#define MESHARD_NO_TIMEOUT (__builtin_huge_val())

/* MPI's thread levels. */
typedef int meshard_thread_level;
enum {
  MESHARD_THREAD_SINGLE = 0,
  MESHARD_THREAD_FUNNELED = 1,
  MESHARD_THREAD_SERIALIZED = 2,
  MESHARD_THREAD_MULTIPLE = 3
};

/* MESHARD_* environment variables override these, and give all other settings. */
typedef struct meshard_context_options {
  size_t struct_size;
  meshard_device device; /* By default the host. With MESHARD_CUDA, each rank takes a GPU. */
  int gpu;               /* -1 chooses by the rank's place on its machine. */
  double timeout;        /* In seconds, or MESHARD_NO_TIMEOUT. */
  const char* trace;     /* A file for the timeline. */
  const char* name;      /* Errors show it, which tells the contexts of an ensemble apart. */
  meshard_thread_level thread_level; /* What meshard asks for if it starts MPI. */
  int reserved;
} meshard_context_options;
#define MESHARD_CONTEXT_OPTIONS_INIT \
  {sizeof(meshard_context_options),  \
   MESHARD_DEVICE_DEFAULT,           \
   -1,                               \
   600,                              \
   NULL,                             \
   NULL,                             \
   MESHARD_THREAD_MULTIPLE,          \
   0}

/* Works on a duplicate of `comm`. MPI must be running. */
MESHARD_API meshard_status meshard_context_create(MPI_Comm comm,
                                                  const meshard_context_options* options,
                                                  meshard_context** context);

/* Works on all ranks. If MPI is not running yet, this starts it, and the context ends it.
 * `argc` and `argv` may be NULL. */
MESHARD_API meshard_status meshard_context_start(int* argc, char*** argv,
                                                 const meshard_context_options* options,
                                                 meshard_context** context);

/* Ends the context, and returns what destroying it could only log, such as a mismatch that shows
 * only now. An error on one rank makes it fail on all. If it fails, the context has not ended, so
 * you can still abort. Destroy it afterwards. */
MESHARD_API meshard_status meshard_context_close(meshard_context* context);
MESHARD_API void meshard_context_destroy(meshard_context* context);

/* Local. Ends the context on this rank at once and drops its pending work, but leaves the job and
 * its other contexts running. The context's other ranks get MESHARD_ERROR_PEER_FAILED with
 * `message`, or for NULL with this thread's last error. Destroy the context afterwards. */
MESHARD_API meshard_status meshard_context_fail(const meshard_context* context,
                                                const char* message);

/* Ends the whole job with status 1, and prints one message for all ranks: `message`, or for NULL
 * the last error. With a NULL context, it takes the oldest open one, or else MPI_Abort. */
MESHARD_API __attribute__((noreturn)) void meshard_abort(const meshard_context* context,
                                                         const char* message);

/* The string is valid until the context is destroyed. */
MESHARD_API const char* meshard_context_name(const meshard_context* context);

MESHARD_API int meshard_context_rank(const meshard_context* context);
MESHARD_API int meshard_context_size(const meshard_context* context);
MESHARD_API int meshard_context_node_count(const meshard_context* context);
MESHARD_API int meshard_context_local_rank(const meshard_context* context);
MESHARD_API int meshard_context_local_size(const meshard_context* context);
MESHARD_API int meshard_context_gpu(const meshard_context* context); /* -1 on the host. */
MESHARD_API const meshard_group* meshard_context_world(const meshard_context* context);

/* Meshes. A list of axes is their names with commas between them: "dp,tp". */

#define MESHARD_REST (-1) /* As a size: whatever the other axes leave. */

typedef struct meshard_axis {
  const char* name;
  int size;
} meshard_axis;

typedef struct meshard_mesh_options {
  size_t struct_size;
  const int* ranks; /* The context rank at each position, row-major. By default 0, 1, 2, ... */
  size_t rank_count;
} meshard_mesh_options;
#define MESHARD_MESH_OPTIONS_INIT {sizeof(meshard_mesh_options), NULL, 0}

/* Collective over the context. The last axis varies fastest. */
MESHARD_API meshard_status meshard_mesh_create(const meshard_context* context,
                                               const meshard_axis* axes, size_t axis_count,
                                               const meshard_mesh_options* options,
                                               meshard_mesh** mesh);
MESHARD_API void meshard_mesh_destroy(meshard_mesh* mesh);

/* Both are local, and make a new mesh: the slice through this rank that keeps only `axes`, or the
 * slice at one coordinate. */
MESHARD_API meshard_status meshard_mesh_submesh(const meshard_mesh* mesh, const char* axes,
                                                meshard_mesh** submesh);
MESHARD_API meshard_status meshard_mesh_at(const meshard_mesh* mesh, const char* axis,
                                           int coordinate, meshard_mesh** slice);

/* 1 or 0, which is also the answer for NULL. */
MESHARD_API int meshard_mesh_contains(const meshard_mesh* mesh, int rank);

/* Of one axis, or for NULL of the whole mesh. */
MESHARD_API meshard_status meshard_mesh_size(const meshard_mesh* mesh, const char* axis, int* size);

MESHARD_API meshard_status meshard_mesh_coordinate(const meshard_mesh* mesh, const char* axis,
                                                   int* coordinate);

/* The context rank that lies `steps` further along an axis. Past an end it is MESHARD_NOBODY,
 * unless the axis is periodic. */
MESHARD_API meshard_status meshard_mesh_neighbor(const meshard_mesh* mesh, const char* axis,
                                                 int steps, int periodic, int* rank);

/* The ranks that differ from this one only along `axes`. The first request for several axes is
 * collective over the group. */
MESHARD_API meshard_status meshard_mesh_group(const meshard_mesh* mesh, const char* axes,
                                              const meshard_group** group);

MESHARD_API int meshard_group_rank(const meshard_group* group);
MESHARD_API int meshard_group_size(const meshard_group* group);

/* Streams and events. All of these are local. */

typedef struct meshard_stream_options {
  size_t struct_size;
  meshard_device device;
  int high_priority;
} meshard_stream_options;
#define MESHARD_STREAM_OPTIONS_INIT {sizeof(meshard_stream_options), MESHARD_DEVICE_DEFAULT, 0}

MESHARD_API meshard_status meshard_stream_create(const meshard_context* context, const char* name,
                                                 const meshard_stream_options* options,
                                                 meshard_stream** stream);

/* Your cudaStream_t, which stays yours, and the way back. */
MESHARD_API meshard_status meshard_stream_wrap_cuda(const meshard_context* context,
                                                    void* cuda_stream, const char* name,
                                                    meshard_stream** stream);
MESHARD_API meshard_status meshard_stream_native_cuda(const meshard_stream* stream,
                                                      void** cuda_stream);

/* Waits for its work, unless it is wrapped. Synchronize first to hear of a failure. */
MESHARD_API void meshard_stream_destroy(meshard_stream* stream);

MESHARD_API meshard_status meshard_stream_record(const meshard_stream* stream,
                                                 const meshard_event* event);
MESHARD_API meshard_status meshard_stream_wait(const meshard_stream* stream,
                                               const meshard_event* event);
MESHARD_API meshard_status meshard_stream_synchronize(const meshard_stream* stream);

/* Drops the pending work without waiting for other ranks, so that its memory can be freed. If there
 * is any, the stream and the groups of that work fail with MESHARD_ERROR_CANCELLED. On a GPU, only
 * communication can be dropped, and that fails the whole context. */
MESHARD_API meshard_status meshard_stream_cancel(const meshard_stream* stream);

typedef struct meshard_event_options {
  size_t struct_size;
  meshard_device device;
  int reserved;
} meshard_event_options;
#define MESHARD_EVENT_OPTIONS_INIT {sizeof(meshard_event_options), MESHARD_DEVICE_DEFAULT, 0}

MESHARD_API meshard_status meshard_event_create(const meshard_context* context,
                                                const meshard_event_options* options,
                                                meshard_event** event);
MESHARD_API void meshard_event_destroy(meshard_event* event);
MESHARD_API meshard_status meshard_event_reached(const meshard_event* event, int* reached);
MESHARD_API meshard_status meshard_event_synchronize(const meshard_event* event);

/* A CUDA graph. `work` enqueues on the GPU's stream, and returns 0, or else the capture fails.
 * Capturing and launching are collective over the groups of the captured calls. */
typedef struct meshard_graph meshard_graph;
typedef int (*meshard_capture_function)(void* user);

MESHARD_API meshard_status meshard_graph_capture(const meshard_context* context,
                                                 const meshard_stream* stream, const char* name,
                                                 meshard_capture_function work, void* user,
                                                 meshard_graph** graph);
MESHARD_API meshard_status meshard_graph_launch(const meshard_graph* graph);
MESHARD_API void meshard_graph_destroy(meshard_graph* graph);

#ifdef __cplusplus
}
#endif

#endif
