#pragma once

#include "meshard/context.hpp"

namespace meshard::bench {

/// Times an exact dot product, beside a plain one.
void run_dot_bench(const Context& context, int argc, char** argv);

}  // namespace meshard::bench
