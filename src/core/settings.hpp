#pragma once

#include <string>

#include "meshard/options.hpp"

namespace meshard::detail {

/// The options with every MESHARD_* variable applied, and checked.
ContextOptions resolve_settings(ContextOptions options);

/// The settings that all ranks must share, a line each.
std::string describe_shared_settings(const ContextOptions& settings);

}  // namespace meshard::detail
