#pragma once

#include "comm/transports/nccl/api.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// How buffers are registered with a communicator: by ncclCommRegister, or by
/// ncclCommWindowRegister. Only windows let NCCL use its symmetric kernels.
enum class Registration { local, window };

/// Whether both the header and the loaded library have windows.
inline bool nccl_has_windows() {
  return std::min(NCCL_VERSION_CODE, nccl_version()) >= NCCL_VERSION(2, 27, 0);
}

/// Whether ncclCommAbort stops all work that NCCL runs on windows. Symmetric kernels ignore an
/// abort before NCCL 2.29.7. From Blackwell on, the copy engines do large gathers, and they always
/// ignore an abort.
inline bool can_abort_work_on_windows(int gpu_generation) {
  return nccl_version() >= NCCL_VERSION(2, 29, 7) && gpu_generation < 10;
}

/// NCCL's windows must cover whole pages.
inline std::size_t whole_pages(std::size_t bytes) {
  return round_up(std::max<std::size_t>(bytes, 1), kPage);
}

/// `buffer` must start a block of whole pages from ncclMemAlloc. Registering a window is
/// collective. NCCL may set `*handle` after the call has returned, and leaves it null if it
/// registers nothing.
ncclResult_t register_buffer(ncclComm_t comm, Registration kind, View buffer, void** handle);

ncclResult_t deregister_buffer(ncclComm_t comm, Registration kind, void* handle);

}  // namespace meshard::detail
