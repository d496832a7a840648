#pragma once

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// For MESHARD_CHECK, since NCCL compares nothing. Waits until the other ranks of the call have
/// come to it, and throws on all of them if theirs differs.
void compare_before_launch(const Call& call, const Members& members, Bootstrap& setup);

}  // namespace meshard::detail
