#pragma once

#include <functional>
#include <memory>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/shared_heap.hpp"
#include "core/log.hpp"

namespace meshard::detail {

/// Zeroed shared memory. Dropping the last copy frees it, locally and without waiting.
using SharedMemory = std::shared_ptr<std::byte>;

/// Allocates shared memory for a context's groups. Both calls are collective over the group, and
/// need the context's set-up lock.
///
/// They return null on a member that is alone on its node. If any member cannot make or map the
/// memory, they return null on all members, and the first such case in a context is logged.
class SharedAllocator {
 public:
  SharedAllocator(std::shared_ptr<SharedHeap> heap, const Log& log)
      : heap_(std::move(heap)), log_(log) {}

  /// A buffer for each member, which the other members on its node can read. The first `used_bytes`
  /// get their pages now, and the rest when they are first touched.
  SharedMemory allocate_each(const Members& members, Bootstrap& setup, std::string_view what,
                             std::size_t bytes, std::size_t used_bytes);

  /// One block for each node, which all members on that node can write. Each is charged an equal
  /// part. `prepare` gets the block, and populates the pages that this member should allocate now.
  SharedMemory allocate_per_node(const Members& members, Bootstrap& setup, std::string_view what,
                                 std::size_t bytes, const std::function<void(std::byte*)>& prepare);

 private:
  class Attempt;

  void warn_of_fallback(const Members& members, const std::string& problem);

  std::shared_ptr<SharedHeap> heap_;
  const Log& log_;
  bool has_warned_ = false;
};

}  // namespace meshard::detail
