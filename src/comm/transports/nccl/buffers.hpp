#pragma once

#include <list>
#include <memory>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/transports/nccl/communicator_manager.hpp"
#include "comm/transports/nccl/registration.hpp"

namespace meshard::detail {

/// Allocates GPU buffers with ncclMemAlloc for the groups of one set of ranks, and registers the
/// symmetric buffers with that set's communicator. Changes need the set-up lock. They also take
/// the device's launch lock, under which other threads look buffers up.
class GpuBuffers {
 public:
  /// A group of one has no communicator, and registers nothing.
  GpuBuffers(CudaDevice& device, CommunicatorManager& manager, NcclCommunicator* communicator,
             Registration kind)
      : device_(device), manager_(manager), communicator_(communicator), kind_(kind) {}

  /// Collective. A symmetric buffer must have the same count on all ranks.
  std::shared_ptr<Allocation> allocate(Bootstrap& setup, std::size_t count, DType dtype,
                                       bool symmetric);

  /// Keeps an object until all ranks have dropped the newest symmetric buffer.
  void attach_to_newest(std::shared_ptr<void> object) {
    registered_.back().attached = std::move(object);
  }

  /// A hash of the symmetric buffer in which the view starts, and of the offset there. It is equal
  /// on ranks that pass the same slice, and 0 for other memory.
  [[nodiscard]] std::uint64_t slice_hash(ConstView view) const;

  /// What `allocate` returned for the symmetric buffer in which the view lies, or null.
  [[nodiscard]] std::shared_ptr<Allocation> symmetric_buffer_of(ConstView view) const;

  /// How many of the symmetric buffers this rank still holds.
  [[nodiscard]] std::size_t live_symmetric_buffers() const;

  /// Call this before the communicator is destroyed. An abort does not need it.
  void deregister_all();

 private:
  struct Registered {
    std::shared_ptr<Allocation> memory;
    /// What `allocate` returned. It expires when the user drops the buffer.
    std::weak_ptr<Allocation> user_pointer;
    std::uint64_t number = 0;  ///< The same on all ranks.
    void* handle = nullptr;
    std::shared_ptr<void> attached{};
  };

  void drop_unused(Bootstrap& setup);
  void deregister(const Registered& buffer);

  CudaDevice& device_;
  CommunicatorManager& manager_;
  NcclCommunicator* communicator_;
  Registration kind_;
  std::list<Registered> registered_;
  std::uint64_t registrations_ = 0;
};

}  // namespace meshard::detail
