#pragma once

#include <deque>
#include <memory>

#include "comm/transports/shm/free_list.hpp"
#include "comm/transports/shm/windows.hpp"
#include "device/device.hpp"

namespace meshard::detail {

/// A group's shared buffers. Taking one is collective, since it may need a new window; giving one
/// back is local. Where there is no shared memory to be had, the memory is private.
class Pool {
 public:
  /// The buffers keep `owner` alive, which must keep this pool and the windows alive.
  Pool(Neighbourhood group, Windows& windows, AnyDevice& device, std::weak_ptr<void> owner)
      : group_(group), windows_(windows), device_(device), owner_(std::move(owner)) {}

  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype);
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype);

 private:
  struct NodeCopy {
    std::byte* begin = nullptr;
    std::size_t bytes = 0;
    std::weak_ptr<const void> lease;
  };

  std::shared_ptr<Allocation> or_private(std::shared_ptr<Allocation> shared, std::size_t count,
                                         DType dtype);

  Neighbourhood group_;
  Windows& windows_;
  AnyDevice& device_;
  std::weak_ptr<void> owner_;
  FreeList free_;
  /// The same sizes on all members; `begin` is null on one that got no window.
  std::deque<NodeCopy> node_copies_;
};

}  // namespace meshard::detail
