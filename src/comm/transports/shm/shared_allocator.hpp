#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/shared_heap.hpp"
#include "core/log.hpp"

namespace meshard::detail {

/// Zeroed shared memory. Dropping the last copy frees it, locally and without waiting.
using SharedMemory = std::shared_ptr<std::byte>;

/// Allocates shared memory for a group. Both calls are collective and need the context's set-up
/// lock.
///
/// They return null on a member that is alone on its node. If any rank cannot make or map the
/// memory, they return null on all members, and the first such case in a context is logged.
class SharedAllocator {
 public:
  SharedAllocator(std::shared_ptr<SharedHeap> heap, const Log& log)
      : heap_(std::move(heap)), log_(log) {}

  /// A buffer for each member, which its neighbours can read. Only the first `used_bytes` take
  /// memory before they are written.
  SharedMemory allocate_each(const Members& members, Bootstrap& setup, std::string_view what,
                             std::size_t bytes, std::size_t used_bytes);

  /// One block for each node, which all its members can write. It has `share` bytes for each of
  /// them, in whole pages, and each backs the first `used_bytes` of its share now.
  SharedMemory allocate_common(const Members& members, Bootstrap& setup, std::string_view what,
                               std::size_t share, std::size_t used_bytes);

 private:
  class Attempt;

  void warn_of_fallback(const Members& members, const std::string& problem);

  std::shared_ptr<SharedHeap> heap_;
  const Log& log_;
  bool has_warned_ = false;
};

}  // namespace meshard::detail
