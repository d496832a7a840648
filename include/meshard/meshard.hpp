#pragma once

// The whole C++ API.

#include "meshard/adamw.hpp"
#include "meshard/cast.hpp"
#include "meshard/context.hpp"
#include "meshard/dist_tensor.hpp"
#include "meshard/error.hpp"
#include "meshard/fsdp.hpp"
#include "meshard/load.hpp"
#include "meshard/mesh.hpp"
#include "meshard/redistribution.hpp"
