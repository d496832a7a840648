#pragma once

// The whole C++ API.

#include "meshard/cast.hpp"
#include "meshard/context.hpp"
#include "meshard/dist_tensor.hpp"
#include "meshard/error.hpp"
#include "meshard/fsdp.hpp"
#include "meshard/load.hpp"
#include "meshard/loss_scaler.hpp"
#include "meshard/mesh.hpp"
#include "meshard/optimizer.hpp"
#include "meshard/redistribution.hpp"
#include "meshard/save.hpp"
#include "meshard/state_copy.hpp"
#include "meshard/trace.hpp"
