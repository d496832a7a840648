#ifndef MESHARD_C_CHECKPOINT_H
#define MESHARD_C_CHECKPOINT_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/optimizer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a checkpoint holds, in sections. Adding is local. It keeps the models, optimizers and
 * tensors that it is given, but only refers to your own memory. */
typedef struct meshard_state meshard_state;

/* `group` holds the ranks that save and load together. */
MESHARD_API meshard_status meshard_state_create(const meshard_group* group, meshard_state** state);
MESHARD_API void meshard_state_destroy(meshard_state* state);

MESHARD_API meshard_status meshard_state_add_model(meshard_state* state, const char* section,
                                                   meshard_fsdp* model);
MESHARD_API meshard_status meshard_state_add_optimizer(meshard_state* state, const char* section,
                                                       meshard_optimizer* optimizer);
MESHARD_API meshard_status meshard_state_add_param_state(meshard_state* state, const char* section,
                                                         meshard_param_state* arrays);
/* The scaler then goes on scaling its model until the state is destroyed too. */
MESHARD_API meshard_status meshard_state_add_loss_scaler(meshard_state* state, const char* section,
                                                         meshard_loss_scaler* scaler);
MESHARD_API meshard_status meshard_state_add_tensor(meshard_state* state, const char* section,
                                                    const char* name, const meshard_tensor* tensor);

/* One number, or a short list, in host memory. A save checks that all ranks have the same. */
MESHARD_API meshard_status meshard_state_add_value(meshard_state* state, const char* section,
                                                   const char* name, void* value,
                                                   meshard_dtype dtype);
MESHARD_API meshard_status meshard_state_add_values(meshard_state* state, const char* section,
                                                    const char* name, meshard_view values);

/* An array of which each rank has any number of rows, such as particles. The ranks' rows are saved
 * end to end, as one tensor. A load on as many ranks gives each its own rows back, and any other
 * gives even shares. The functions return 0 on success, and must not communicate. */
typedef struct meshard_rows {
  size_t struct_size;
  meshard_dtype dtype;      /* For a struct, MESHARD_U8, with its size as the row's shape. */
  meshard_device device;    /* Where the rows lie: MESHARD_HOST or MESHARD_CUDA. */
  const int64_t* row_shape; /* Of one row. It is copied at once. */
  size_t row_ndim;          /* If 0, a row is one number. */
  int (*get)(void** data, int64_t* count, void* user); /* The rows that this rank has now. */
  /* Makes `get` give that many rows. A load calls it once it has passed its checks. */
  int (*resize)(int64_t count, void* user);
  void* user;
} meshard_rows;
#define MESHARD_ROWS_INIT \
  {sizeof(meshard_rows), MESHARD_U8, MESHARD_HOST, NULL, 0, NULL, NULL, NULL}

/* Adding a name again replaces its array. */
MESHARD_API meshard_status meshard_state_add_rows(meshard_state* state, const char* section,
                                                  const char* name, const meshard_rows* rows);

/* The same for rows at the start of `storage`, which may have room for more. `count` is their
 * number: one I32, I64 or U64 in host memory, which a save reads and a load sets. */
MESHARD_API meshard_status meshard_state_add_row_buffer(meshard_state* state, const char* section,
                                                        const char* name, meshard_view storage,
                                                        const int64_t* row_shape, size_t row_ndim,
                                                        meshard_view count);

/* Bytes that mean nothing to meshard. The functions return 0 on success, and must not communicate.
 */
typedef struct meshard_extra_state {
  size_t struct_size;
  int (*get)(const void** bytes, size_t* count, void* user); /* They are copied at once. */
  int (*set)(const void* bytes, size_t count, void* user);
  /* Is called with each saved rank's bytes, where `set` cannot have this rank's own. */
  int (*set_of_rank)(int rank, const void* bytes, size_t count, void* user);
  void* user;
  int per_rank; /* If 0, a save checks that all ranks give the same bytes. */
  int reserved;
} meshard_extra_state;
#define MESHARD_EXTRA_STATE_INIT {sizeof(meshard_extra_state), NULL, NULL, NULL, NULL, 0, 0}

MESHARD_API meshard_status meshard_state_add_extra(meshard_state* state, const char* section,
                                                   const char* owner,
                                                   const meshard_extra_state* extra);

/* Saving and loading are collective over the state's group, and all ranks get the same status. */

typedef struct meshard_file {
  const char* name;
  const void* bytes;
  size_t count;
} meshard_file;

/* How tensors of a state relate to tensors in files that are laid out differently. A load applies a
 * mapping, and a save undoes it. meshard/mapping.hpp explains the fields. For every field but
 * struct_size, 0 or NULL is the default, so an array can be written with designated initialisers.
 */
typedef struct meshard_mapping {
  size_t struct_size;
  const char* state;  /* Names with commas between them, such as "h.{i}.qkv". */
  const char* stored; /* Such as "h.{i}.q,h.{i}.k,h.{i}.v". */
  const int64_t* sizes;
  size_t size_count;
  int64_t groups;
  int64_t unpadded_size;
  const char* section;
  int dim;
  int transpose;
  int is_optional;
  int reserved;
} meshard_mapping;
#define MESHARD_MAPPING_INIT {sizeof(meshard_mapping), NULL, NULL, NULL, 0, 0, 0, NULL, 0, 0, 0, 0}

/* Stores a section's floats in a narrower dtype. A finite value that would overflow is an error. */
typedef struct meshard_narrowing {
  size_t struct_size;
  const char* section; /* NULL is "model". */
  const char* except;  /* Names in the files that keep their dtype, with commas between them. */
  meshard_dtype dtype; /* MESHARD_BF16, which is the default, MESHARD_F16 or MESHARD_F32. */
  int reserved;
} meshard_narrowing;
#define MESHARD_NARROWING_INIT {sizeof(meshard_narrowing), NULL, NULL, MESHARD_BF16, 0}

typedef struct meshard_save_options {
  size_t struct_size;
  const meshard_file* files; /* Further files for the same commit. Rank 0's count. */
  size_t file_count;
  uint64_t file_bytes; /* A larger section becomes several files. 0 is the default. */
  size_t block_bytes;  /* What has one writer and one checksum. 0 is the default. */
  int show_progress;
  int background;      /* Return once the state is copied, and write on a thread. */
  int first_replica;   /* Save the first replica, instead of refusing replicas that differ. */
  int allow_narrowing; /* Lets meshard_series_save take `narrow`. */
  const meshard_mapping* mappings;
  size_t mapping_count;
  const meshard_narrowing* narrow; /* At most one for each section. */
  size_t narrow_count;
} meshard_save_options;
#define MESHARD_SAVE_OPTIONS_INIT \
  {sizeof(meshard_save_options), NULL, 0, 0, 0, 1, 0, 0, 0, NULL, 0, NULL, 0}

/* Writes all of the state, or nothing. */
MESHARD_API meshard_status meshard_save(meshard_state* state, const char* path,
                                        const meshard_save_options* options);

/* Returns once the state's save in the background is committed, or says why it is not. */
MESHARD_API meshard_status meshard_state_wait(meshard_state* state);

typedef struct meshard_load_options {
  size_t struct_size;
  /* Gives the state's name for a stored one, or NULL to skip it. It is copied at once. */
  const char* (*rename)(const char* stored, void* user);
  int (*filter)(const char* name, void* user); /* Whether a name of the state takes part. */
  void* user;
  int strict;       /* Whether a name that only one side has is an error. */
  int verify_first; /* Read twice, so that damage never touches the state. */
  int show_progress;
  int restore_settings; /* Gives optimizers their stored options, and models their flags. */
  const meshard_mapping* mappings; /* They apply after `rename`. */
  size_t mapping_count;
  int allow_narrowing; /* Lets meshard_series_resume take a step that was saved with `narrow`. */
  int reserved;
} meshard_load_options;
#define MESHARD_LOAD_OPTIONS_INIT \
  {sizeof(meshard_load_options), NULL, NULL, NULL, 1, 0, 1, 0, NULL, 0, 0, 0}

/* Fills the state on any mesh, from a checkpoint, a Hugging Face folder, or a safetensors or .npy
 * file. */
MESHARD_API meshard_status meshard_load(meshard_state* state, const char* path,
                                        const meshard_load_options* options);

/* The names that, in its last load, only the state had, or only the files. NULL after the last. */
MESHARD_API const char* meshard_state_missing(const meshard_state* state, size_t index);
MESHARD_API const char* meshard_state_unexpected(const meshard_state* state, size_t index);

/* Only the library makes these, so a later version may add fields at the end. */
typedef struct meshard_setting_difference {
  const char* section;
  const char* name; /* Such as "h.0.mlp.weight.weight_decay". */
  double stored;
  double present;
} meshard_setting_difference;

/* The settings whose stored values differed in the state's last load, and were not restored. NULL
 * after the last. Each lives until the state's next load. */
MESHARD_API const meshard_setting_difference* meshard_state_differing_setting(
    const meshard_state* state, size_t index);

/* The tensors that a path holds, sorted by section and name. */
typedef struct meshard_listing meshard_listing;

/* Only the library makes these, so a later version may add fields at the end. */
typedef struct meshard_tensor_info {
  const char* section; /* "model" for a single file. */
  const char* name;
  const int64_t* shape;
  size_t ndim;
  const char* dtype_name; /* Such as "f32", or the file's own for a dtype that meshard lacks. */
  meshard_dtype dtype;    /* MESHARD_DTYPE_DEFAULT if it cannot be loaded. */
  int is_alias;           /* A second name of a tied tensor. */
  int64_t local_rows;     /* This rank's share, if all ranks of the group load it as rows. */
} meshard_tensor_info;

/* Reads the headers of any path that meshard_load takes. With a group it is collective, and only
 * rank 0 opens files. With NULL it is local. */
MESHARD_API meshard_status meshard_listing_create(const meshard_group* group, const char* path,
                                                  meshard_listing** listing);
MESHARD_API void meshard_listing_destroy(meshard_listing* listing);

MESHARD_API size_t meshard_listing_count(const meshard_listing* listing);

/* These live as long as the listing. They are NULL after the last, or for a name that it lacks. */
MESHARD_API const meshard_tensor_info* meshard_listing_at(const meshard_listing* listing,
                                                          size_t index);
MESHARD_API const meshard_tensor_info* meshard_listing_find(const meshard_listing* listing,
                                                            const char* section, const char* name);

/* A series is a folder of checkpoints named step-N. */

/* Sets later steps aside. Then deletes all but `keep` sound steps, or none for 0. */
MESHARD_API meshard_status meshard_series_save(meshard_state* state, const char* folder,
                                               int64_t step, int keep,
                                               const meshard_save_options* options);

/* Loads the highest sound step, and gives its number, or -1 if the folder has no steps. Steps of
 * which none is sound are an error. */
MESHARD_API meshard_status meshard_series_resume(meshard_state* state, const char* folder,
                                                 const meshard_load_options* options,
                                                 int64_t* step);

/* Collective. The step that meshard_series_resume would try first, or -1. */
MESHARD_API meshard_status meshard_series_newest(const meshard_group* group, const char* folder,
                                                 int64_t* step);
MESHARD_API meshard_status meshard_series_load(meshard_state* state, const char* folder,
                                               int64_t step, const meshard_load_options* options);

/* meshard_listing_create for one step. */
MESHARD_API meshard_status meshard_series_list(const meshard_group* group, const char* folder,
                                               int64_t step, meshard_listing** listing);

#ifdef __cplusplus
}
#endif

#endif
