#pragma once

#include "meshard/c/checkpoint.h"
#include "meshard/save.hpp"

// C's options of a save or load as C++'s. They must have been completed.

namespace meshard::capi {

/// Only rank 0 of the state's group reads `files`.
SaveOptions save_options(const meshard_save_options& given, int rank);

LoadOptions load_options(const meshard_load_options& given);

}  // namespace meshard::capi
