#include "comm/transports/nccl/api.hpp"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
// Weak, so that a program built against a newer NCCL still starts with an older library.
#pragma weak ncclCommRevoke
#endif

namespace meshard::detail {

void revoke([[maybe_unused]] ncclComm_t comm) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
  ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
#endif
}

}  // namespace meshard::detail
