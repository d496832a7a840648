#pragma once

#include <optional>

#include "comm/algorithms/inter_node/bruck.hpp"
#include "comm/algorithms/inter_node/leader_exchange.hpp"
#include "comm/algorithms/inter_node/pair_exchange.hpp"
#include "comm/algorithms/inter_node/pairwise.hpp"
#include "comm/algorithms/inter_node/pipeline.hpp"
#include "comm/algorithms/inter_node/scratch_pool.hpp"

namespace meshard::detail {

/// The collectives of a group whose members do not all share memory. Every call starts with the
/// PairExchange or the LeaderExchange, which completes a short call, and in which the members of a
/// long one agree. It runs one call at a time, under the HostBackend's lock.
class InterNodeCollectives {
 public:
  struct Services {
    const Members& members;
    /// Whether the members of each node share memory. If not, each is treated as a node of its own,
    /// and only the order of sums follows the real nodes.
    bool nodes_share_memory;
    IntraNodeCollectives* on_node;  ///< Null for a member that shares memory with no other.
    const GroupChannel& channel;
    std::size_t chunk_bytes;
    bool has_fast_network;
    int spins;
    StorePolicy stores;
    std::shared_ptr<ScratchPool> scratch;
    const LibraryBuffers& library_buffers;
  };

  explicit InterNodeCollectives(const Services& services);

  /// Fills in what select_algorithm needs to know about the nodes.
  void describe(GroupShape& shape) const;

  /// The private memory that a running call takes from the pool.
  [[nodiscard]] std::size_t scratch_bytes() const { return scratch_bytes_; }

  /// Reserves scratch memory for four calls at once: on a model's three streams, and on the
  /// caller's.
  void expect_overlap() { scratch_->reserve(4, scratch_bytes_); }

  /// Null unless the group has two ranks.
  [[nodiscard]] PairExchange* pair() { return pair_ ? &*pair_ : nullptr; }

  /// For any algorithm but pair_exchange. `call` must stay alive until the coroutine ends.
  Coroutine run(const Call& call, Algorithm algorithm, bool into_node_copy);

  /// The first step of a long call, which compares the signatures.
  Coroutine agree(const Call& call, Agreement& agreement);

  /// Whether the running call is a blocking one that the peers may need to get their buffers back.
  [[nodiscard]] bool must_finish() const { return must_finish_; }

  /// Hands all pending messages to the endpoint, which keeps their memory, and `node_memory`, until
  /// MPI is done. It makes no MPI call. Returns what expires once MPI has released the caller's
  /// buffers, if it must.
  std::weak_ptr<const void> give_up(const std::shared_ptr<const void>& node_memory);

 private:
  Coroutine run_long(const Call& call, Algorithm algorithm, bool into_node_copy);
  Coroutine report_unequal_counts(const Call& call);
  [[nodiscard]] std::span<std::byte> memory_for_bruck(std::size_t wanted) const;

  std::optional<Members> apart_;
  const Members& members_;  ///< With the nodes that messages go between.
  IntraNodeCollectives* on_node_;
  NetworkPlan plan_;
  std::shared_ptr<ScratchPool> scratch_;
  std::size_t bruck_bytes_;
  bool bruck_uses_workspace_;
  std::size_t scratch_bytes_;
  ScratchPool::Area* area_ = nullptr;  ///< The scratch memory of the running call.
  bool must_finish_ = false;
  TreeSum sum_;
  DirectBuffers direct_;
  std::optional<PairExchange> pair_;
  std::optional<LeaderExchange> leaders_;
  Bruck bruck_;
  Pairwise pairwise_;
  Pipeline pipeline_;
};

}  // namespace meshard::detail
