/* The sizes, places and numbers that compiled programs rely on, on 64-bit machines. A struct of
 * options may grow at its end; nothing else here may change. */

#include "meshard/meshard.h"

#define FIELD(type, field, offset) \
  _Static_assert(offsetof(meshard_##type, field) == (offset), #field)
/* Padding at the end could not be told from a later field. */
#define LAST(type, field, offset) \
  FIELD(type, field, offset);     \
  _Static_assert((offset) + sizeof(((meshard_##type*)0)->field) == sizeof(meshard_##type), #type)

LAST(view, device, 20);
LAST(box, shape, 72);
FIELD(axis, size, 8);
LAST(file, count, 16);
LAST(precision, reduce, 12);
FIELD(context_options, trace, 24);
FIELD(context_options, name, 32);
LAST(context_options, reserved, 44);
LAST(group_options, timeout, 16);
LAST(mesh_options, rank_count, 16);
LAST(stream_options, high_priority, 12);
LAST(event_options, reserved, 12);
FIELD(call_options, accumulate, 20);
LAST(call_options, recv_tag, 68);
LAST(message_info, reserved, 20);
LAST(statistic, other, 16); /* NOLINT(bugprone-sizeof-expression): the field is a pointer. */
LAST(statistic_value, place, 16);
LAST(allocate_options, symmetric, 12);
FIELD(tensor_options, device, 20);
LAST(tensor_options, reserved, 44);
LAST(redistribution_options, reserved, 20);
FIELD(fsdp_options, order, 76);
LAST(fsdp_options, offload, 92);
FIELD(unit_options, reserved, 44);
LAST(unit_options, reserved2, 60);
FIELD(param_options, reserved, 44);
LAST(param_options, reserved2, 52);
LAST(clip_options, reserved, 20);
FIELD(adamw_options, rate_factor, 48);
LAST(adamw_options, reserved, 60);
FIELD(sgd_options, reserved, 52);
LAST(sgd_options, reserved2, 60);
LAST(muon_options, stochastic_rounding, 84);
LAST(matrix_product, beta, 108);
LAST(param_state_options, copies_values, 20);
LAST(loss_scaler_options, reserved, 44);
LAST(rows, user, 48);
LAST(tensor_info, local_rows, 48);
LAST(extra_state, reserved, 44);
FIELD(save_options, background, 44);
FIELD(save_options, allow_narrowing, 52);
LAST(save_options, narrow_count, 80);
FIELD(load_options, restore_settings, 44);
LAST(load_options, reserved, 68);
LAST(mapping, reserved, 76);
LAST(narrowing, reserved, 28);
LAST(setting_difference, present, 24);
