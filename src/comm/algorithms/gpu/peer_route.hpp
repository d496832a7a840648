#pragma once

#include "comm/transports/gpu_peers/peer_memory.hpp"
#include "kernels/cuda/kernels.hpp"

namespace meshard::detail {

/// What the sums of one list of ranks need to read the terms from their node's other GPUs: the
/// mappings, and a barrier among those GPUs.
class PeerRoute {
 public:
  /// What the route needs for itself, behind the staging memory.
  static std::size_t own_bytes(const Members& members);

  /// `own` is that memory, zeroed. `status` must outlive the route's work.
  PeerRoute(CudaDevice& device, const Members& members, View own,
            kernels::cuda::BarrierStatus& status)
      : memory(device, members), device_(device), members_(members), own_(own), status_(status) {}

  /// Collective, once the route's own memory is mapped. Adds up known values, and returns what
  /// went wrong on any member, if anything. The route must not be used then.
  [[nodiscard]] std::string check(Bootstrap& setup) const;

  /// The barrier gives up after `timeout`, and then names `call` in the status.
  void barrier(cudaStream_t stream, std::uint64_t call, Seconds timeout) const;

  /// Makes `sum` read the view at which `peers` lie, from each member of the node in order.
  void read_from_peers(kernels::cuda::Reduction& sum, ConstView own, PeerViews peers) const;

  PeerMemory memory;

 private:
  [[nodiscard]] kernels::cuda::Barrier barrier_for(Seconds timeout) const;

  CudaDevice& device_;
  const Members& members_;
  View own_;
  kernels::cuda::BarrierStatus& status_;
};

}  // namespace meshard::detail
