#include "core/fail.hpp"
#include "peer.hpp"

namespace meshard::bench {

std::unique_ptr<Peer> make_nccl_peer(const Context& /*context*/, const Stream& /*stream*/) {
  detail::fail(ErrorCode::unavailable, "this meshard was built without CUDA and NCCL");
}

}  // namespace meshard::bench
