#pragma once

#include <array>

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
          .factor = call.factor,
          .accumulate = call.accumulate,
          .op = call.op,
          .stores = stores};
}

/// The output of a scan's first member, for a piece of its input.
inline void start_scan(const Call& call, const Members& members, ConstView input, View output,
                       kernels::host::Stores stores = {}) {
  if (call.collective == Collective::exclusive_scan) {
    kernels::host::fill(output, kernels::identity_of(call.op, output.dtype()));
  } else if (is_logical(call.op)) {
    const std::array term = {input.data()};
    kernels::host::reduce(epilogue_of(call, members, term, input.dtype(), output));
  } else {
    kernels::host::cast(input, output, stores);
  }
}

/// How many inputs make up a member's output of a scan.
inline int terms_of_scan(const Call& call, int member) {
  return call.collective == Collective::scan ? member + 1 : member;
}

}  // namespace meshard::detail
