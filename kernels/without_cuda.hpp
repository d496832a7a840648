#pragma once

#include "core/fail.hpp"

namespace meshard::detail {

[[noreturn]] inline void refuse_cuda() {
  fail(ErrorCode::unavailable,
       "CUDA was asked for, but this meshard was built without it; install the CUDA "
       "Toolkit and NCCL, and configure with -DMESHARD_CUDA=ON");
}

}  // namespace meshard::detail
