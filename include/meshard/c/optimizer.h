#ifndef MESHARD_C_OPTIMIZER_H
#define MESHARD_C_OPTIMIZER_H

#include <stddef.h>

#include "meshard/c/fsdp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The defaults and the arithmetic are PyTorch's. */
typedef struct meshard_optimizer meshard_optimizer;

typedef struct meshard_adamw_options {
  size_t struct_size;
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double rate_factor; /* Multiplies the learning rate, whatever that is set to later. */
} meshard_adamw_options;
#define MESHARD_ADAMW_OPTIONS_INIT {sizeof(meshard_adamw_options), 1e-3, 0.9, 0.999, 1e-8, 0.01, 1}

typedef struct meshard_sgd_options {
  size_t struct_size;
  double learning_rate;
  double momentum;
  double dampening;
  double weight_decay;
  double rate_factor;
  int nesterov;
  int reserved;
} meshard_sgd_options;
#define MESHARD_SGD_OPTIONS_INIT {sizeof(meshard_sgd_options), 1e-3, 0, 0, 0, 1, 0, 0}

/* Collective. For all parameters of a built model. */
MESHARD_API meshard_status meshard_adamw_create(meshard_fsdp* model,
                                                const meshard_adamw_options* options,
                                                meshard_optimizer** optimizer);
MESHARD_API meshard_status meshard_sgd_create(meshard_fsdp* model,
                                              const meshard_sgd_options* options,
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
MESHARD_API meshard_status meshard_adamw_set_options(meshard_optimizer* optimizer,
                                                     const meshard_param* param,
                                                     const meshard_adamw_options* options);
MESHARD_API meshard_status meshard_sgd_set_options(meshard_optimizer* optimizer,
                                                   const meshard_param* param,
                                                   const meshard_sgd_options* options);

MESHARD_API meshard_status meshard_optimizer_set_learning_rate(meshard_optimizer* optimizer,
                                                               double rate);

/* After meshard_fsdp_finish_backward. It also zeroes the gradients. If one of them is not finite,
 * it changes nothing and gives MESHARD_ERROR_NOT_FINITE; on a GPU, the next wait or save does. */
MESHARD_API meshard_status meshard_optimizer_step(meshard_optimizer* optimizer);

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
