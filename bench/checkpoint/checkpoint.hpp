#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// `meshard-bench checkpoint`. The arguments begin with that word.
void run_checkpoint_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
