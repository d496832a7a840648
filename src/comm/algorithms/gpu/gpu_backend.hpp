#pragma once

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/gpu/rank_set_resources.hpp"

namespace meshard::detail {

/// Runs a group's calls on GPUs, by enqueuing NCCL operations and kernels. Each call is ordered
/// after the rank's previous one, on whatever stream, because NCCL communicators that run
/// concurrently can deadlock. Launches from different threads take turns on the GPU's LaunchOrder
/// mutex.
class GpuBackend final : public Backend {
 public:
  /// Local.
  GpuBackend(const NcclContext& context, const GroupServices& group,
             std::shared_ptr<RankSetResources> resources);

  void launch(std::span<const TrackedCall> calls, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(const AllocationRequest& request) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order, DType dtype) override;

  // A launch of a CUDA graph makes these calls for each of its tracked calls, around its own. They
  // need the LaunchOrder's mutex.

  /// Returns whether the call involves other ranks. If not, it is finished.
  bool begin_replay(const TrackedCall& call, cudaStream_t stream);
  void end_replay(const std::shared_ptr<const Marker>& end) { shared_->last_call = end; }

 private:
  std::shared_ptr<Allocation> allocate(const AllocationRequest& request, bool is_summed);
  /// The end of the call that this group's next one must wait for.
  [[nodiscard]] std::shared_ptr<const Marker>& previous_call() const;
  void keep_for_graph(std::span<const TrackedCall> calls, Capture& capture) const;
  void become_communicator_user();
  [[nodiscard]] std::uint64_t registered_places(const TrackedCall& call) const;
  void run_alone(const TrackedCall& call, cudaStream_t stream);
  void communicate(std::span<const TrackedCall> calls, cudaStream_t stream);
  void run_collective(const GpuCall& work, Comparisons::Ticket ticket);

  NcclContext context_;
  GroupServices group_;
  const Members& members_;
  std::shared_ptr<RankSetResources> shared_;
  ComparedGroup compared_;
};

}  // namespace meshard::detail
