#pragma once

#include <array>
#include <functional>

#include "comm/algorithms/gpu/peer_route.hpp"
#include "comm/algorithms/gpu/slice_leaders.hpp"
#include "comm/transports/nccl/link.hpp"
#include "kernels/cuda/kernels.hpp"

// The GPU algorithms. How they cut a call into pieces depends only on what the ranks compare: the
// signature, and where the views lie in symmetric buffers.

namespace meshard::detail {

/// Rows of the staging memory are multiples of this many elements, which keeps them aligned.
inline constexpr std::size_t kRowAlignment = 64;

/// One call of a group of several ranks, and what it works with.
struct GpuCall {
  const Call& call;
  const Members& members;
  Link group;
  View staging;  ///< A view of bytes, of the same size on all ranks.
  /// Whether the input lies in a symmetric buffer, and the ranks compare where.
  bool input_is_symmetric = false;

  /// `count` elements of the staging memory, from byte `offset` on.
  [[nodiscard]] View stage(std::size_t offset, std::size_t count, DType dtype) const {
    return {staging.slice(offset, count * size_of(dtype)).data(), count, dtype, Device::cuda};
  }

  /// The last step: divides a sum, adds it to the output if the call accumulates, and rounds.
  [[nodiscard]] kernels::cuda::Reduction epilogue(ConstView sum, View output) const {
    return {.first = sum,
            .output = output,
            .divisor = call.divisor_on(members.size()),
            .accumulate = call.accumulate,
            .op = call.op};
  }

  /// The most elements that a row can have, if `rows` rows must fit in the staging memory.
  [[nodiscard]] std::size_t longest_row(std::size_t rows, DType dtype) const {
    return round_down(staging.bytes() / size_of(dtype) / rows, kRowAlignment);
  }
};

/// Whether a rank first casts its input into its slice of the output, on which NCCL works in place.
bool casts_into_its_slice(const Call& call);

/// Runs a collective that does not reduce. The caller has done the cast of `casts_into_its_slice`.
void move_data(const GpuCall& work);

/// NCCL adds, in `dtype`. The slices of a reduce_scatter are even.
void reduce_natively(const GpuCall& reduction, DType dtype);

/// Runs a call of the Composer. `run_part` gets each collective that it is made of.
void compose(const GpuCall& work, const std::function<void(const GpuCall&)>& run_part);

/// On which the stages of a long ordered sum overlap. The pairs are by half of the staging memory.
struct SumStreams {
  explicit SumStreams(CudaDevice& device)
      : sums(device.make_stream("sums", Priority::high)),
        network(device.make_stream("network", Priority::high)) {}

  std::shared_ptr<DeviceStream> sums;
  std::shared_ptr<DeviceStream> network;
  Marker collected;
  std::array<Marker, 2> added;
  std::array<Marker, 2> finished;
};

/// What an ordered sum runs on.
struct SumRoute {
  const SliceLeaders& slice_leaders;
  SumStreams& streams;
  /// If it is null, NCCL moves the terms over `node`: a communicator of this node's members alone.
  const PeerRoute* peers;
  NcclCommunicator* node;
  /// If it is not null, NCCL adds between nodes over it. See RankSetResources::rail.
  NcclCommunicator* rail;
  bool communicators_may_overlap;
  Comparisons::Ticket ticket;
  Seconds barrier_timeout;
};

/// meshard's kernel adds inside a node, and without a rail also between nodes.
void reduce_in_order(const GpuCall& reduction, const SumRoute& route);

/// The least staging memory in which every reduction can work on rows of kRowAlignment elements,
/// also as a part of a composed call, which has half of it.
std::size_t least_staging_bytes(const Members& members, const SliceLeaders& slice_leaders);

}  // namespace meshard::detail
