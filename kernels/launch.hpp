#pragma once

#include "device/device.hpp"
#include "kernels/adamw_step.hpp"

// The kernels, in stream order, on the stream's device. Callers have checked the arguments.
// Scalars that one kernel makes for another stay in device memory, so no step needs the host.

namespace meshard::kernels {

void cast(detail::DeviceStream& stream, ConstView input, View output);

void zero(detail::DeviceStream& stream, View output);

/// Adds the squares of `input` to `total`, which is one f64.
void add_squares(detail::DeviceStream& stream, ConstView input, View total);

/// Multiplies f32 `values` by min(1, max_norm / (norm + 1e-6)), where `squared_norm` is one f64.
/// A norm that is not finite leaves them as they are.
void clip(detail::DeviceStream& stream, View values, ConstView squared_norm, double max_norm);

void adamw(detail::DeviceStream& stream, const AdamWTensors& tensors, const AdamWStep& step);

}  // namespace meshard::kernels
