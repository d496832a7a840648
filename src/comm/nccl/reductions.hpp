#pragma once

#include "comm/nccl/link.hpp"
#include "comm/nccl/routes.hpp"
#include "kernels/cuda/kernels.hpp"

// The two ways in which GPUs reduce. How they cut a call into pieces follows only from what all
// ranks agree on, never from a buffer's place or kind.

namespace meshard::detail {

/// Rows of the staging memory are multiples of this many elements, which keeps them aligned.
inline constexpr std::size_t kRowAlignment = 64;

/// One reduce_scatter or all_reduce of a group of several ranks, and what it works with.
struct GpuReduction {
  const Call& call;
  const Members& members;
  Link group;
  View staging;  ///< Bytes, as many on all ranks.

  /// `count` elements of the staging memory, from a byte on.
  [[nodiscard]] View stage(std::size_t offset, std::size_t count, DType dtype) const {
    return {staging.slice(offset, count * size_of(dtype)).data(), count, dtype, Device::cuda};
  }

  /// The last step: divides a sum, adds it to the output if the call accumulates, and rounds.
  [[nodiscard]] kernels::cuda::Reduction ending(ConstView sum, View output) const {
    return {.first = sum,
            .output = output,
            .divisor = call.op == Op::avg ? members.size() : 1.0,
            .accumulate = call.accumulate};
  }
};

/// NCCL adds, in `dtype`.
void reduce_natively(const GpuReduction& reduction, DType dtype);

/// meshard's kernel adds inside a node. Between nodes it does too, unless there is a `rail`: the
/// communicator of the members that have this rank's place on their nodes.
void reduce_in_order(const GpuReduction& reduction, const Routes& routes, Communicator* rail);

/// The staging bytes without which some reduction could not work on one row.
std::size_t least_staging_bytes(const Members& members, const Routes& routes);

}  // namespace meshard::detail
