#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "meshard/context_options.hpp"

namespace meshard::detail {

/// The options with every MESHARD_* variable applied, and checked. A variable whose name is nearly
/// a setting's is refused.
ContextOptions resolve_settings(ContextOptions options);

/// Refuses what cannot be a timeout. `role` names it in the error.
void check_timeout(std::chrono::duration<double> timeout, std::string_view role);

/// The MESHARD_* variables of the environment that mean nothing, in order.
std::vector<std::string> unknown_variables();

struct SettingValue {
  std::string_view variable;
  std::string value;  ///< As the variable would give it; empty if nothing is chosen.
  bool from_environment = false;
};

std::vector<SettingValue> list_settings(const ContextOptions& settings);

/// The settings that all ranks must share, a line each.
std::string describe_shared_settings(const ContextOptions& settings);

}  // namespace meshard::detail
