#pragma once

#include <memory>

#include "comm/algorithms/gpu/gpu_call.hpp"
#include "comm/algorithms/selection.hpp"
#include "comm/algorithms/services.hpp"
#include "comm/transports/nccl/buffers.hpp"

namespace meshard::detail {

/// What the GPU backends of one context share.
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

/// The NCCL communicators and the staging memory that all groups of the same ranks, in the same
/// order, share. NCCL connects a communicator at its first use, and it holds little memory until
/// then.
struct RankSetResources {
  /// Collective over the first group of these ranks.
  RankSetResources(const NcclContext& context, const GroupServices& first_group);

  /// Collective. Apart from the constructor, so that a lack of memory loses no communicator.
  void allocate_staging(const NcclContext& context, Bootstrap& setup);

  /// In the order of their making.
  [[nodiscard]] std::vector<NcclCommunicator*> communicators() const;

  Members members;
  /// The first group's. It carries the signatures of all groups' calls, and its serial number names
  /// the set.
  std::shared_ptr<GroupChannel> channel;
  ComparisonTree tree;
  SliceLeaders slice_leaders;
  NcclCommunicator* collectives = nullptr;  ///< Null for a single rank.
  /// The same ranks again, for sends and receives. NCCL garbles a transfer of which only one end is
  /// registered, and nothing is registered with this communicator.
  NcclCommunicator* pairs = nullptr;
  /// The ranks that have this rank's place on their nodes. Null unless all of several nodes have
  /// the same number of members, and more than one.
  NcclCommunicator* rail = nullptr;
  GpuBuffers buffers;
  std::shared_ptr<Allocation> staging;
  Marker last_call;
  /// The sums for which Backend::prepare has connected the ranks.
  std::vector<Algorithm> prepared;
  /// The serial number of the latest group that was made on it.
  std::uint64_t last_wanted = 0;
};

}  // namespace meshard::detail
