#ifndef MESHARD_C_OPTIMIZER_H
#define MESHARD_C_OPTIMIZER_H

#include <stddef.h>
#include <stdint.h>

#include "meshard/c/fsdp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The defaults and the formulas are PyTorch's. */
typedef struct meshard_optimizer meshard_optimizer;

typedef struct meshard_adamw_options {
  size_t struct_size;
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double rate_factor;      /* Multiplies the learning rate, whatever that is set to later. */
  int stochastic_rounding; /* Of weights that are stored in 16 bits. */
  int reserved;
} meshard_adamw_options;
#define MESHARD_ADAMW_OPTIONS_INIT \
  {sizeof(meshard_adamw_options), 1e-3, 0.9, 0.999, 1e-8, 0.01, 1, 1, 0}

typedef struct meshard_sgd_options {
  size_t struct_size;
  double learning_rate;
  double momentum;
  double dampening;
  double weight_decay;
  double rate_factor;
  int nesterov;
  int reserved;
  int stochastic_rounding;
  int reserved2;
} meshard_sgd_options;
#define MESHARD_SGD_OPTIONS_INIT {sizeof(meshard_sgd_options), 1e-3, 0, 0, 0, 1, 0, 0, 1, 0}

typedef int meshard_muon_scaling;
enum { MESHARD_MUON_ORIGINAL = 0, MESHARD_MUON_MATCH_RMS_ADAMW = 1 };

typedef struct meshard_muon_options {
  size_t struct_size;
  double learning_rate;
  double weight_decay;
  double momentum;
  double coefficients[3];
  double epsilon;
  double rate_factor;
  int nesterov;
  meshard_muon_scaling scaling;
  int iterations;
  int stochastic_rounding;
} meshard_muon_options;
#define MESHARD_MUON_OPTIONS_INIT                                                        \
  {sizeof(meshard_muon_options), 1e-3, 0.1, 0.95, {3.4445, -4.7750, 2.0315}, 1e-7, 1, 1, \
   MESHARD_MUON_ORIGINAL,        5,    1}

/* output = alpha x left x right + beta x output, as BLAS's gemm computes it. All are dense and
 * row-major, and lie on the model's device. Later versions may add fields at the end. */
typedef struct meshard_matrix_product {
  meshard_view left;   /* [rows, depth], or [depth, rows] if it is transposed. */
  meshard_view right;  /* [depth, columns], or [columns, depth] if it is transposed. */
  meshard_view output; /* [rows, columns]. With a beta of 0, it may hold anything. */
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int transposes_left;
  int transposes_right;
  float alpha;
  float beta;
} meshard_matrix_product;

/* Returns 0, or else the step fails with MESHARD_ERROR_CANCELLED. On a GPU, it enqueues the product
 * on the model's stream. */
typedef int (*meshard_multiply_function)(const meshard_matrix_product* product, void* user);

/* Collective. For all parameters of a built model. */
MESHARD_API meshard_status meshard_adamw_create(meshard_fsdp* model,
                                                const meshard_adamw_options* options,
                                                meshard_optimizer** optimizer);
MESHARD_API meshard_status meshard_sgd_create(meshard_fsdp* model,
                                              const meshard_sgd_options* options,
                                              meshard_optimizer** optimizer);

/* The same for some of a model's parameters. */
MESHARD_API meshard_status meshard_adamw_create_for(const meshard_param* const* params,
                                                    size_t count,
                                                    const meshard_adamw_options* options,
                                                    meshard_optimizer** optimizer);
MESHARD_API meshard_status meshard_sgd_create_for(const meshard_param* const* params, size_t count,
                                                  const meshard_sgd_options* options,
                                                  meshard_optimizer** optimizer);

/* For matrices, and stacks of them. `dtype` is that of the products: f32, the default, or bf16. */
MESHARD_API meshard_status meshard_muon_create_for(const meshard_param* const* params, size_t count,
                                                   meshard_multiply_function multiply, void* user,
                                                   meshard_dtype dtype,
                                                   const meshard_muon_options* options,
                                                   meshard_optimizer** optimizer);

MESHARD_API void meshard_optimizer_destroy(meshard_optimizer* optimizer);

/* Of one parameter. Setting replaces all fields, so get them first, into options from their _INIT.
 */
MESHARD_API meshard_status meshard_adamw_get_options(const meshard_optimizer* optimizer,
                                                     const meshard_param* param,
                                                     meshard_adamw_options* options);
MESHARD_API meshard_status meshard_sgd_get_options(const meshard_optimizer* optimizer,
                                                   const meshard_param* param,
                                                   meshard_sgd_options* options);
MESHARD_API meshard_status meshard_muon_get_options(const meshard_optimizer* optimizer,
                                                    const meshard_param* param,
                                                    meshard_muon_options* options);
MESHARD_API meshard_status meshard_adamw_set_options(meshard_optimizer* optimizer,
                                                     const meshard_param* param,
                                                     const meshard_adamw_options* options);
MESHARD_API meshard_status meshard_sgd_set_options(meshard_optimizer* optimizer,
                                                   const meshard_param* param,
                                                   const meshard_sgd_options* options);
MESHARD_API meshard_status meshard_muon_set_options(meshard_optimizer* optimizer,
                                                    const meshard_param* param,
                                                    const meshard_muon_options* options);

MESHARD_API meshard_status meshard_optimizer_set_learning_rate(meshard_optimizer* optimizer,
                                                               double rate);

/* After meshard_fsdp_finish_backward. It also zeroes the gradients. If one of them is not finite,
 * it changes nothing and gives MESHARD_ERROR_NOT_FINITE; on a GPU, the next wait or save does. */
MESHARD_API meshard_status meshard_optimizer_step(meshard_optimizer* optimizer);

/* An array for each of these parameters, sharded as the parameter is: for a moving average, or the
 * state of your own optimizer. */
typedef struct meshard_param_state meshard_param_state;

typedef struct meshard_param_state_options {
  size_t struct_size;
  const char* suffix;  /* Follows each parameter's name in a checkpoint. */
  meshard_dtype dtype; /* f32. */
  int copies_values;   /* It starts as the parameters' values, and not as zero. */
} meshard_param_state_options;
#define MESHARD_PARAM_STATE_OPTIONS_INIT \
  {sizeof(meshard_param_state_options), NULL, MESHARD_DTYPE_DEFAULT, 0}

/* Collective. */
MESHARD_API meshard_status meshard_param_state_create(const meshard_param* const* params,
                                                      size_t count,
                                                      const meshard_param_state_options* options,
                                                      meshard_param_state** state);
MESHARD_API void meshard_param_state_destroy(meshard_param_state* state);

/* Element i belongs to element i of meshard_param_shard. */
MESHARD_API meshard_status meshard_param_state_shard(const meshard_param_state* state,
                                                     const meshard_param* param,
                                                     meshard_view* piece);

/* Dynamic loss scaling for f16: multiply the loss by the scale, and update before each step. */
typedef struct meshard_loss_scaler meshard_loss_scaler;

typedef struct meshard_loss_scaler_options {
  size_t struct_size;
  double initial_scale;
  double min_scale;
  double growth;
  double backoff;
  int growth_interval;
  int reserved;
} meshard_loss_scaler_options;
#define MESHARD_LOSS_SCALER_OPTIONS_INIT \
  {sizeof(meshard_loss_scaler_options), 65536, 1, 2, 0.5, 2000, 0}

MESHARD_API meshard_status meshard_loss_scaler_create(meshard_fsdp* model,
                                                      const meshard_loss_scaler_options* options,
                                                      meshard_loss_scaler** scaler);
MESHARD_API void meshard_loss_scaler_destroy(meshard_loss_scaler* scaler);
MESHARD_API meshard_status meshard_loss_scaler_scale(const meshard_loss_scaler* scaler,
                                                     double* scale);

/* After an overflow, `finite` is 0 and optimizers skip their step. It may be NULL. */
MESHARD_API meshard_status meshard_loss_scaler_update(meshard_loss_scaler* scaler, int* finite);

#ifdef __cplusplus
}
#endif

#endif
