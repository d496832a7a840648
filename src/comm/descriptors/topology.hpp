#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

namespace meshard::detail {

/// Where a rank runs inside its machine. Each number counts over the whole machine.
struct Place {
  /// The rank is not bound at that level, or the machine has no such level.
  static constexpr int kNone = -1;

  int package = kNone;
  int domain = kNone;  ///< Its NUMA domain.
  int cache = kNone;   ///< Its last-level cache.

  /// From the widest to the narrowest.
  static constexpr std::array kLevels = {&Place::package, &Place::domain, &Place::cache};
};

/// Where the ranks of a context run. A node is a set of ranks that can share memory. It is a whole
/// machine, unless ContextOptions::pretend_nodes splits the machine into several nodes.
struct Topology {
  int rank = 0;
  std::vector<int> node_of;        ///< By context rank.
  std::vector<int> local_rank_of;  ///< By context rank: its index among its node's ranks.
  std::vector<std::string> host_of_node;
  /// By context rank: its rank in MPI_COMM_WORLD. Empty if the context's ranks are the world's.
  std::vector<int> world_rank_of;
  std::string context_name;
  int node_count = 1;
  int local_size = 1;        ///< The context's ranks on this rank's node.
  int ranks_on_machine = 1;  ///< The context's ranks on this machine, over all its nodes.
  int rank_on_machine = 0;   ///< Among the whole job's ranks on this machine, if that is known.
  /// The cores that the context's ranks on this machine may use, within their CPU quota.
  int cores_on_machine = 1;
  std::vector<Place> places;    ///< By local rank on this rank's node.
  std::size_t cache_bytes = 0;  ///< This rank's share of the cache; 0 if it is unknown.
  bool has_fast_network = true;

  [[nodiscard]] const std::string& host_of(int any_rank) const {
    return host_of_node[node_of[any_rank]];
  }

  /// "rank 0", or in a context on a part of the job, "rank 0 (world rank 2)".
  [[nodiscard]] std::string describe_self() const;

  /// What follows a group in errors: ` of context "member 1" (world ranks 2-3)`. Empty for an
  /// unnamed context on the whole job.
  [[nodiscard]] std::string context_suffix() const;

  [[nodiscard]] bool has_a_core_each() const { return ranks_on_machine <= cores_on_machine; }
};

}  // namespace meshard::detail
