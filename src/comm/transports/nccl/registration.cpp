#include "comm/transports/nccl/registration.hpp"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
// Weak, so that a program built against NCCL 2.27 or newer still starts with an older library.
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#endif

namespace meshard::detail {

ncclResult_t register_buffer(ncclComm_t comm, [[maybe_unused]] Registration kind, View buffer,
                             void** handle) {
  *handle = nullptr;
  const std::size_t bytes = whole_pages(buffer.bytes());
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  if (kind == Registration::window) {
    return ncclCommWindowRegister(comm, buffer.data(), bytes,
                                  reinterpret_cast<ncclWindow_t*>(handle), NCCL_WIN_COLL_SYMMETRIC);
  }
#endif
  return ncclCommRegister(comm, buffer.data(), bytes, handle);
}

ncclResult_t deregister_buffer(ncclComm_t comm, [[maybe_unused]] Registration kind, void* handle) {
  if (handle == nullptr) return ncclSuccess;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  if (kind == Registration::window) {
    return ncclCommWindowDeregister(comm, static_cast<ncclWindow_t>(handle));
  }
#endif
  return ncclCommDeregister(comm, handle);
}

}  // namespace meshard::detail
