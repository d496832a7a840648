#pragma once

#include "capi/handles.hpp"

// The arguments that the blocking and the non-blocking calls share.

namespace meshard::capi {

ReduceScatterOptions scatter_options(meshard_op op, const meshard_call_options* options);
ReduceOptions reduce_options(meshard_op op, const meshard_call_options* options);

/// Of a call that reduces nothing.
CallOptions call_options(const meshard_call_options* options);

/// NULL is an empty list, which the call refuses.
Counts counts_of(const meshard_group* group, const size_t* counts);

}  // namespace meshard::capi
