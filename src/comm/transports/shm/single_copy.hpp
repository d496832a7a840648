#pragma once

#include <cstdint>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "core/log.hpp"

namespace meshard::detail {

/// Reads the private memory of the node's other ranks with process_vm_readv, in which the kernel
/// makes the only copy. After `probe`, any thread may use it.
class SingleCopy {
 public:
  /// Collective over the context. Tries a read between all ranks that share a node. Single copy
  /// stays off unless all ranks want it and every read works.
  void probe(Bootstrap& everyone, const Topology& topology, bool wanted, const Log& log);

  [[nodiscard]] bool works() const { return works_; }

  /// `local_rank` is the other rank's local rank on this node.
  void read(int local_rank, std::uint64_t address, void* target, std::size_t bytes) const;

 private:
  std::vector<int> processes_;  ///< By local rank: the process id.
  std::uint64_t token_ = 0;
  bool works_ = false;
};

}  // namespace meshard::detail
