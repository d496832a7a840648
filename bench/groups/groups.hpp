#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// `meshard-bench groups`. The arguments begin with that word.
void run_groups_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
