#pragma once

#include <cstdint>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "core/log.hpp"

namespace meshard::detail {

/// Reads the private memory of the node's other ranks, in one copy by the kernel.
class SingleCopy {
 public:
  /// Collective over the context. Tries it between all ranks that share a node. Unless that works
  /// everywhere and all want it, it stays off.
  void probe(Bootstrap& everyone, const Topology& topology, bool wanted, const Log& log);

  [[nodiscard]] bool works() const { return works_; }

  /// `place` is the other rank's on this node.
  void read(int place, std::uint64_t address, void* target, std::size_t bytes) const;

 private:
  std::vector<int> processes_;  ///< By place.
  std::uint64_t token_ = 0;
  bool works_ = false;
};

}  // namespace meshard::detail
