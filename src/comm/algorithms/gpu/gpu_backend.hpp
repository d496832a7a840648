#pragma once

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/gpu/gpu_call.hpp"
#include "comm/transports/nccl/buffers.hpp"

namespace meshard::detail {

/// What the transports of one context share.
struct NcclContext {
  CudaDevice& device;
  CommunicatorManager& manager;
  FlightRecorder& recorder;
  std::size_t staging_bytes;
  /// Whether NCCL keeps the launches of all communicators in order by itself, on all ranks.
  bool implicit_order;
  /// Whether all ranks have a thread that may call MPI, and so can forward each other's signatures.
  bool can_forward;
  Registration on_one_node;
  Registration across_nodes;

  [[nodiscard]] Registration registration_for(const Members& members) const {
    return members.nodes.size() == 1 ? on_one_node : across_nodes;
  }
};

/// A group's collectives on GPUs. It only enqueues: each call comes after the rank's last one, on
/// whatever stream, because communicators that run freely beside each other can deadlock.
class GpuBackend final : public Backend {
 public:
  /// Collective.
  GpuBackend(NcclContext context, const Members& members, Bootstrap& setup);

  void launch(const TrackedCall& call, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order) override;
  void close(bool together) noexcept override;

 private:
  NcclCommunicator* connect(const ncclUniqueId& id, int size, int rank);
  NcclCommunicator* connect_group(Bootstrap& setup);
  NcclCommunicator* connect_rail(Bootstrap& setup);
  void warm_up(std::initializer_list<SumOrder> orders);
  [[nodiscard]] std::uint64_t symmetric_slices(const TrackedCall& call) const;
  void communicate(const TrackedCall& call, cudaStream_t stream);
  void reduce(const GpuCall& reduction);

  NcclContext context_;
  const Members& members_;
  Bootstrap& bootstrap_;
  SliceLeaders slice_leaders_;
  ComparedGroup compared_;
  NcclCommunicator* group_;  ///< Null for a group of one.
  /// The same ranks again, for sends and receives. NCCL garbles one whose two ends are not both
  /// registered or both unregistered, and nothing is registered with this communicator.
  NcclCommunicator* pairs_;
  NcclCommunicator*
      rail_;  ///< Null unless there are several nodes, of several members each, all even.
  GpuBuffers buffers_;
  std::shared_ptr<Allocation> staging_;
  Marker last_call_;
};

}  // namespace meshard::detail
