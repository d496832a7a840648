#ifndef MESHARD_C_STATISTICS_H
#define MESHARD_C_STATISTICS_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sums and extremes of all elements of a tensor. They are exact until one final rounding, so they
 * have the same bits on any mesh and device. */
typedef int meshard_statistic_kind;
enum {
  MESHARD_STATISTIC_SUM = 0,
  MESHARD_STATISTIC_MEAN = 1,
  MESHARD_STATISTIC_DOT = 2,
  MESHARD_STATISTIC_NORM = 3,
  MESHARD_STATISTIC_MAX_NORM = 4,
  MESHARD_STATISTIC_MIN = 5,
  MESHARD_STATISTIC_MAX = 6
};

typedef struct meshard_statistic {
  meshard_statistic_kind kind;
  const meshard_tensor* tensor;
  const meshard_tensor* other; /* For a dot product. */
} meshard_statistic;

typedef struct meshard_statistic_value {
  double value;
  double imaginary; /* Of a complex result. */
  /* Of a min, a max or a max norm: the first such element. Entries that do not apply are -1. */
  int64_t place[MESHARD_MAX_DIMS];
} meshard_statistic_value;

/* Collective. Computes them all with one collective. */
MESHARD_API meshard_status meshard_evaluate(const meshard_statistic* statistics, size_t count,
                                            meshard_statistic_value* values);

#ifdef __cplusplus
}
#endif

#endif
