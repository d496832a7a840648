#pragma once

#include <map>
#include <memory>
#include <vector>

#include "comm/algorithms/gpu/rank_set_resources.hpp"

namespace meshard::detail {

/// A context's RankSetResources, by their list of ranks. The ranks of a set make its resources
/// together and free them together, so either all of them have the resources or none has. Its
/// methods need the context's set-up lock.
class RankSetCache {
 public:
  explicit RankSetCache(const NcclContext& context) : context_(context) {}

  /// Collective over the group.
  std::shared_ptr<RankSetResources> find_or_make(const GroupServices& group);

  /// See GpuContext::free_unused_communicators.
  void free_unused(Bootstrap& setup);

  /// Call this before the context destroys its communicators collectively.
  void deregister_buffers();

 private:
  NcclContext context_;
  std::map<std::vector<int>, std::shared_ptr<RankSetResources>> sets_;  ///< By their ranks.
  bool has_warned_ = false;
};

}  // namespace meshard::detail
