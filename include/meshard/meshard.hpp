#pragma once

// The whole C++ API, but for meshard/cuda.hpp.
//
// A program keeps compiling with later versions if it names the fields of options, as in
// {.op = Op::avg}, expects enums to grow, and uses nothing in meshard::detail.
// A handle that is default-made or moved from is false, and a call on it throws.

#include "meshard/cast.hpp"
#include "meshard/context.hpp"
#include "meshard/dist_tensor.hpp"
#include "meshard/error.hpp"
#include "meshard/fsdp.hpp"
#include "meshard/halo_exchange.hpp"
#include "meshard/load.hpp"
#include "meshard/loss_scaler.hpp"
#include "meshard/mesh.hpp"
#include "meshard/muon.hpp"
#include "meshard/optimizer.hpp"
#include "meshard/param_state.hpp"
#include "meshard/preemption.hpp"
#include "meshard/redistribution.hpp"
#include "meshard/request.hpp"
#include "meshard/save.hpp"
#include "meshard/state_copy.hpp"
#include "meshard/statistics.hpp"
#include "meshard/trace.hpp"
