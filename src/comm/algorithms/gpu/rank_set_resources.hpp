#pragma once

#include <memory>

#include "comm/algorithms/gpu/gpu_call.hpp"
#include "comm/algorithms/selection.hpp"
#include "comm/algorithms/services.hpp"
#include "comm/descriptors/allocation_request.hpp"
#include "comm/transports/nccl/buffers.hpp"

namespace meshard::detail {

/// What the GPU backends of one context share.
struct NcclContext {
  CudaDevice& device;
  CommunicatorManager& manager;
  FlightRecorder& recorder;
  const Log& log;
  std::size_t staging_bytes;
  /// Whether NCCL keeps the launches of all communicators in order by itself, on all ranks.
  bool implicit_order;
  /// Whether all ranks have a thread that may call MPI, and so can forward each other's signatures.
  bool can_forward;
  Registration on_one_node;
  Registration across_nodes;
  /// Null unless sums may read the memory of other GPUs.
  kernels::cuda::BarrierStatus* barriers;
  bool& has_warned_of_peers;  ///< Guarded by the set-up lock.

  [[nodiscard]] Registration registration_for(const Members& members) const {
    return members.nodes.size() == 1 ? on_one_node : across_nodes;
  }
};

/// The NCCL communicators and the staging memory that all groups of the same ranks, in the same
/// order, share. NCCL connects a communicator at its first use, and the communicator holds little
/// memory until then. Launches use these under the GPU's LaunchOrder mutex.
struct RankSetResources {
  /// Collective over the first group of these ranks.
  RankSetResources(const NcclContext& context, const GroupServices& first_group);

  /// Collective. This is not part of the constructor, so that running out of memory does not leak
  /// the communicators.
  void allocate_staging(const NcclContext& context, Bootstrap& setup);

  /// Collective. With `is_summed`, the node's other members can read a symmetric buffer directly.
  std::shared_ptr<Allocation> allocate(const NcclContext& context, Bootstrap& setup,
                                       const AllocationRequest& request, bool is_summed);

  /// In the order in which they were made.
  [[nodiscard]] std::vector<NcclCommunicator*> communicators() const;

  Members members;
  /// The first group's channel. It carries the signatures of all the groups' calls, and its serial
  /// number names the set.
  std::shared_ptr<GroupChannel> channel;
  ComparisonTree tree;
  SliceLeaders slice_leaders;
  NcclCommunicator* collectives = nullptr;  ///< Null for a single rank.
  /// The same ranks again, for sends and receives. NCCL garbles a transfer of which only one end is
  /// registered, and nothing is registered with this communicator.
  NcclCommunicator* pairs = nullptr;
  /// The members of this rank's node, if there are several nodes, and several members here. On a
  /// communicator that spans nodes, NCCL gives a transfer inside a node the network's few channels.
  NcclCommunicator* node = nullptr;
  /// The members that have this rank's index on their nodes. Null unless there are several nodes,
  /// all with the same number of members, and that number is above one.
  NcclCommunicator* rail = nullptr;
  GpuBuffers buffers;
  std::shared_ptr<Allocation> staging;  ///< A PeerRoute's own memory follows the first bytes.
  std::size_t staging_bytes = 0;
  std::unique_ptr<PeerRoute> peers;
  std::unique_ptr<SumStreams> sum_streams;
  /// The end of the latest call.
  std::shared_ptr<const Marker> last_call = std::make_shared<Marker>();
  /// The sums for which Backend::prepare has connected the ranks.
  std::vector<Algorithm> prepared;
  /// The serial number of the latest group that was made with these ranks.
  std::uint64_t latest_group_serial = 0;

 private:
  std::string map_newest(Bootstrap& setup, View buffer);
};

}  // namespace meshard::detail
