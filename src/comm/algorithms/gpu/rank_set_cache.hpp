#pragma once

#include <map>
#include <memory>
#include <vector>

#include "comm/algorithms/gpu/rank_set_resources.hpp"

namespace meshard::detail {

/// A context's RankSetResources. All ranks of a set make it together and free it together, so
/// either all of them have it or none has. Its calls need the context's set-up lock.
class RankSetCache {
 public:
  explicit RankSetCache(const NcclContext& context) : context_(context) {}

  /// Collective over the group.
  std::shared_ptr<RankSetResources> find_or_make(const GroupServices& group);

  /// See GpuContext::free_unused_communicators.
  void free_unused(Bootstrap& setup);

  /// Before the communicators end in good order.
  void deregister_buffers();

 private:
  NcclContext context_;
  std::map<std::vector<int>, std::shared_ptr<RankSetResources>> sets_;  ///< By their ranks.
};

}  // namespace meshard::detail
