#pragma once

#include "comm/members.hpp"
#include "comm/mpi/setup_channel.hpp"

namespace meshard::detail {

/// For MESHARD_CHECK, since NCCL compares nothing. Waits until the other ranks of the call have
/// come to it, and throws on all of them if theirs differs.
void compare_before_launch(const Call& call, const Members& members, SetupChannel& setup);

}  // namespace meshard::detail
