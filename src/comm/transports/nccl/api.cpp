#include "comm/transports/nccl/api.hpp"

#include <cstdlib>

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
// Weak, so that a program built against a newer NCCL still starts with an older library.
#pragma weak ncclCommRevoke
#endif

namespace meshard::detail {
namespace {

constexpr const char* kGraphRegister = "NCCL_GRAPH_REGISTER";

// NCCL reads the variable once, at the first call that the process captures, which may be the
// application's. And setenv is safe only before there are threads. So this runs at load time.
[[gnu::constructor]] void turn_off_graph_registration() {
  setenv(kGraphRegister, "0", /*replace=*/0);
}

}  // namespace

bool nccl_registers_in_graphs() { return nccl_setting(kGraphRegister) != "0"; }

void revoke([[maybe_unused]] ncclComm_t comm) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
  ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
#endif
}

}  // namespace meshard::detail
