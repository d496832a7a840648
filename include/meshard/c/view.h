#ifndef MESHARD_C_VIEW_H
#define MESHARD_C_VIEW_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/version.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int meshard_dtype;
enum {
  MESHARD_DTYPE_DEFAULT = 0, /* Only in options. */
  MESHARD_F64 = 1,
  MESHARD_F32 = 2,
  MESHARD_F16 = 3,
  MESHARD_BF16 = 4,
  MESHARD_I8 = 5,
  MESHARD_U8 = 6,
  MESHARD_I32 = 7,
  MESHARD_U32 = 8,
  MESHARD_I64 = 9,
  MESHARD_U64 = 10,
  MESHARD_C64 = 11,
  MESHARD_C128 = 12,
  MESHARD_I16 = 13,
  MESHARD_U16 = 14,
  MESHARD_BOOL = 15,
  MESHARD_F8_E4M3 = 16,
  MESHARD_F8_E5M2 = 17,
  /* These are for a group's calls alone. The first four are the structs below. */
  MESHARD_LOCATED_F64 = 18,
  MESHARD_LOCATED_F32 = 19,
  MESHARD_LOCATED_I64 = 20,
  MESHARD_LOCATED_I32 = 21,
  MESHARD_BYTES = 22 /* Of any other struct. */
};

/* A value and where it was found, for MESHARD_MIN and MESHARD_MAX. */
typedef struct meshard_located_f64 {
  double value;
  int64_t index;
} meshard_located_f64;
typedef struct meshard_located_f32 {
  float value;
  int32_t index;
} meshard_located_f32;
typedef struct meshard_located_i64 {
  int64_t value;
  int64_t index;
} meshard_located_i64;
typedef struct meshard_located_i32 {
  int32_t value;
  int32_t index;
} meshard_located_i32;

typedef int meshard_device;
enum {
  MESHARD_DEVICE_DEFAULT = 0, /* Only in options: the context's. */
  MESHARD_HOST = 1,
  MESHARD_CUDA = 2
};

/* Contiguous elements that someone else owns. A call never writes to its inputs. */
typedef struct meshard_view {
  void* data;
  size_t count; /* In elements. */
  meshard_dtype dtype;
  meshard_device device;
} meshard_view;

MESHARD_API meshard_view meshard_host_view(const void* data, size_t count, meshard_dtype dtype);
MESHARD_API meshard_view meshard_cuda_view(const void* data, size_t count, meshard_dtype dtype);

/* For an input or output that this rank has no use for. */
MESHARD_API meshard_view meshard_no_view(void);

/* The bytes of an element, or 0 for what is no dtype. */
MESHARD_API size_t meshard_dtype_size(meshard_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
