#pragma once

#include <list>
#include <memory>

#include "comm/mpi/setup_channel.hpp"
#include "comm/nccl/fleet.hpp"

namespace meshard::detail {

/// A group's GPU buffers, from ncclMemAlloc. The symmetric ones are registered with its
/// communicator: as windows where NCCL has them, and locally before that.
class Arenas {
 public:
  /// A group of one has no communicator, and registers nothing.
  Arenas(CudaDevice& device, Fleet& fleet, Communicator* communicator, SetupChannel& setup)
      : device_(device), fleet_(fleet), communicator_(communicator), setup_(setup) {}

  /// Collective. Symmetric buffers have one count on all ranks.
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric);

  /// Before the communicator ends in good order.
  void deregister_all();

 private:
  struct Registered {
    std::shared_ptr<Allocation> memory;
    std::weak_ptr<Allocation> lease;
    /// NCCL may write these after its call has returned.
    void* handle = nullptr;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    ncclWindow_t window = nullptr;
#endif
  };

  void drop_unused();
  ncclResult_t start_registering(Registered& arena) const;
  void deregister(const Registered& arena);

  CudaDevice& device_;
  Fleet& fleet_;
  Communicator* communicator_;
  SetupChannel& setup_;
  std::list<Registered> registered_;
};

}  // namespace meshard::detail
