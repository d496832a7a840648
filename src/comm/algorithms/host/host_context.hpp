#pragma once

#include <memory>

#include "comm/algorithms/inter_node/library_buffers.hpp"
#include "comm/algorithms/inter_node/scratch_pool.hpp"
#include "comm/algorithms/selection.hpp"
#include "comm/algorithms/services.hpp"
#include "comm/transports/shm/shared_allocator.hpp"
#include "comm/transports/shm/single_copy.hpp"

namespace meshard::detail {

/// What the host backends of a context share. `allocator` needs the set-up lock; any thread may use
/// the rest.
struct HostContext {
  /// Collective over the context. The references must outlive it.
  HostContext(const RankServices& rank, Bootstrap& everyone)
      : services(rank),
        preferred(parse_preferences(rank.settings.algorithms)),
        heap(std::make_shared<SharedHeap>(open_node_file(everyone, rank.topology), rank.topology,
                                          rank.settings.shm_bytes,
                                          [engine = rank.engine] { return !engine->idle(); })),
        allocator(heap, rank.log) {
    single_copy.probe(everyone, rank.topology, rank.settings.single_copy, rank.log);
  }

  RankServices services;
  Preferences preferred;
  std::shared_ptr<SharedHeap> heap;  ///< Buffers keep it, since they may outlive the context.
  SharedAllocator allocator;
  SingleCopy single_copy;
  std::shared_ptr<ScratchPool> scratch = std::make_shared<ScratchPool>();
  std::shared_ptr<LibraryBuffers> buffers = std::make_shared<LibraryBuffers>();
};

}  // namespace meshard::detail
