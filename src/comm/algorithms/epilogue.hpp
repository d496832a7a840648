#pragma once

#include "comm/descriptors/members.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// A reduction's last step: combines the terms, divides an average, accumulates, and rounds.
inline kernels::host::Reduction epilogue_of(const Call& call, const Members& members,
                                            std::span<const void* const> terms, DType dtype,
                                            View output, kernels::host::Stores stores = {}) {
  return {.inputs = terms,
          .input_dtype = dtype,
          .output = output,
          .divisor = call.divisor_on(members.size()),
          .accumulate = call.accumulate,
          .op = call.op,
          .stores = stores};
}

}  // namespace meshard::detail
